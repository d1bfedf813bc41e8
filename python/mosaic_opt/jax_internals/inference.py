"""JAX's layout inference: under a time limit, and on a copy of a module for the passes.

The search backtracks, so on a kernel without a solution it can run for minutes.
"""

import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.releases.names import MOSAIC, MissingName, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.analysis import inferred

PATCHES = PatchSet("layout inference has no time limit")

_INFER = f"{MOSAIC}.layout_inference:infer_layout"
# When the search must end, and the seconds that it was given.
_deadline: contextvars.ContextVar[tuple[float, float] | None] = contextvars.ContextVar(
    "deadline", default=None
)


class TimeLimitExceeded(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"layout inference did not end within {seconds:g} s")
        self.seconds = seconds


def limited_to(seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """Limits the searches inside. An enclosing limit stays in force instead."""
    own = None if seconds is None else (time.monotonic() + seconds, seconds)
    return bound(_deadline, _deadline.get() or own)


@PATCHES.wrap(_INFER)
@PATCHES.wrap(f"{MOSAIC}:infer_layout")  # JAX 0.10's Pallas calls it by this name.
def _infer_in_time(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    session = current_session()
    with limited_to(session.time_limit if session else None):
        original(*args, **kwargs)


@PATCHES.wrap(f"{MOSAIC}.constraints:_reduce_system_once")
def _check_deadline(original: Callable[..., Any], system: Any) -> Any:
    """Every step of the search passes here."""
    if (deadline := _deadline.get()) and time.monotonic() >= deadline[0]:
        raise TimeLimitExceeded(deadline[1])
    return original(system)


def is_available() -> bool:
    try:
        return bool(resolve(_INFER))
    except MissingName:
        return False


def lent_to_passes(written_for_lane: bool = False) -> contextlib.AbstractContextManager[None]:
    """Lets them see what it will choose."""
    return inferred.lending(inferred.Inference(_infer_on_copy, written_for_lane))


def copy_of(module: ir.Operation) -> ir.Module:
    """Inference takes an `ir.Module`, which `clone` does not give."""
    copy = ir.Module.create(module.location)
    for name in module.attributes:
        copy.operation.attributes[name] = module.attributes[name]
    for op in module.regions[0].blocks[0]:
        op.operation.clone(ip=ir.InsertionPoint(copy.body))
    return copy


def _infer_on_copy(module: ir.Operation) -> ir.Module | None:
    with support.optional("inferred transforms of unions, and inferred layouts, are not checked"):
        infer = resolve(_INFER)
        copy = copy_of(module)
        try:
            PassManager.parse("builtin.module(canonicalize,cse)").run(copy.operation)
            # Inference builds ops of its own, at whatever the insertion point is.
            scratch = ir.Module.create(module.location)
            with ir.InsertionPoint(scratch.body):
                infer(copy, arch=launches.ARCH_MODULE._infer_arch())
        except Exception:  # The lowering will meet it again, and explain it.
            return None
        return copy
    return None
