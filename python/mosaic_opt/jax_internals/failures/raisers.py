"""Explains an exception by the JAX function that raised it.

`buffers` and `copies` register the explanations, which read the facts from that function's locals.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.user_lines import is_users
from mosaic_passes import Diagnostic
from mosaic_passes.diagnostics import Position
from mosaic_passes.rules.rule import Finding, Rule

Locals = Mapping[str, Any]
Explainer = Callable[[Failure, Locals], Diagnostic | None]

# By file and name, since a session wraps some of these functions.
_EXPLAINERS: dict[tuple[str, str], Explainer] = {}


def explain(failure: Failure) -> list[Diagnostic]:
    raiser = failure.frames[0]
    explainer = _EXPLAINERS.get((raiser.f_code.co_filename, raiser.f_code.co_qualname))
    diagnostic = explainer(failure, raiser.f_locals) if explainer else None
    return [diagnostic] if diagnostic else []


def explains(module: Any, *functions: str) -> Callable[[Explainer], Explainer]:
    def register(explainer: Explainer) -> Explainer:
        _EXPLAINERS.update({(module.__file__, name): explainer for name in functions})
        return explainer

    return register


def locals_of(failure: Failure, *functions: str) -> Locals:
    """The locals of the innermost of JAX's `functions` on the stack; empty if none is."""
    frames = (f for f in failure.frames if not is_users(f.f_code.co_filename))
    return next((f.f_locals for f in frames if f.f_code.co_qualname in functions), {})


def report(
    rule: Rule, finding: Finding | None, failure: Failure, where: Position | None = None
) -> Diagnostic | None:
    if not finding:
        return None
    return rule.diagnose(finding, where if where and where.file else failure.where)
