"""On an untested release, lets JAX try a kernel that breaks only limits of JAX.

JAX lifts such limits from one patch release to the next, and the tables may not know. Only if it
fails is the kernel built again, for the rules to explain or the rewrites to mend.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TypeVar

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.patching import bound
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import has_errors

_Built = TypeVar("_Built")


@dataclasses.dataclass
class _FirstTry:
    is_over: bool = False
    # Whether the passes have left something undone, which a failure would call for.
    has_held_back: bool = False
    # The second try must not repeat these.
    reported: list[Diagnostic] = dataclasses.field(default_factory=list)


_first_try: contextvars.ContextVar[_FirstTry | None] = contextvars.ContextVar("try", default=None)


def build_with_retry(build: Callable[[], _Built]) -> _Built:
    if support.is_tested():
        return build()
    with bound(_first_try, first := _FirstTry()):
        try:
            return build()
        except Exception:
            if not first.has_held_back:
                raise
        first.is_over = True
        return build()


def run_passes(run: Callable[..., list[Diagnostic]], legalize: bool) -> list[Diagnostic]:
    """`run` is `run_pipeline`, with its module and its settings."""
    passes, first = ["mosaic-legalize" if legalize else "mosaic-verify"], _first_try.get()
    if first is None or first.is_over:
        found = run(passes, jax_limits="error")
        return [d for d in found if not first or d not in first.reported]
    found = run(["mosaic-verify"], jax_limits="off")
    if has_errors(found):
        return run(passes, jax_limits="error") if legalize else found
    first.has_held_back = legalize or has_errors(run(passes, jax_limits="error"))
    first.reported = found
    return found
