"""Spares JAX the work that it repeats while it lowers one kernel, which pays for the rules.

Each function here depends on its arguments and the target alone, and leaves no IR behind.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable
from typing import Any

from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound

PATCHES = PatchSet("lowering a kernel takes a few percent longer")

_results: contextvars.ContextVar[dict[Hashable, Any]] = contextvars.ContextVar("results")


def for_kernel() -> contextlib.AbstractContextManager[None]:
    return bound(_results, {})


@PATCHES.wrap(f"{MOSAIC}.constraints:IsTransferableSmemRegisters._constant_holds")
def _try_transfer(original: Callable[..., bool], constraint: Hashable) -> bool:
    """Inference tries a transfer out anew for each op that has it, and at each step."""
    results = _results.get({})
    if (holds := results.get(constraint)) is None:
        holds = results[constraint] = original(constraint)
    return holds


@PATCHES.wrap(f"{MOSAIC}.mma:MMALayouts.__init__")
def _build_layouts(original: Callable[..., None], layouts: Any, *args: Any, **kwargs: Any) -> None:
    """Each load of a tile compares its layout with six of these."""
    results, key = _results.get({}), (args, *kwargs.items())
    if key not in results:
        original(layouts, *args, **kwargs)
        results[key] = dict(vars(layouts))
    vars(layouts).update(results[key])
