"""Explains an exception by the JAX function that raised it.

`buffers` and `copies` list the explanations, which read the facts from that function's locals.
"""

from collections.abc import Callable

from mosaic_opt.jax_internals.failures.failure import Failure, Locals
from mosaic_opt.jax_internals.releases.clues import Function
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.rules.rule import Finding, Rule

Explainer = Callable[[Failure, Locals], Diagnostic | None]


class Raisers:
    def __init__(self) -> None:
        self._explainers: dict[Function, Explainer] = {}

    def explains(self, *functions: Function) -> Callable[[Explainer], Explainer]:
        def register(explainer: Explainer) -> Explainer:
            self._explainers |= dict.fromkeys(functions, explainer)
            return explainer

        return register

    def explain(self, failure: Failure) -> list[Diagnostic]:
        raiser = failure.frames[0]
        known = (each for function, each in self._explainers.items() if function.runs_in(raiser))
        diagnostic = (
            explainer(failure, raiser.f_locals) if (explainer := next(known, None)) else None
        )
        return [diagnostic] if diagnostic else []


def report(
    rule: Rule, finding: Finding | None, failure: Failure, where: Position | None = None
) -> Diagnostic | None:
    if not finding:
        return None
    return rule.diagnose(finding, where if where and where.file else failure.where)
