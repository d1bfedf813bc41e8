"""JAX's layout inference: under a time limit, and on a copy of a module for the passes.

The search backtracks, so on a kernel without a solution it can run for minutes.
"""

import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_opt.jax_internals import dead_ends
from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.releases.clues import Function
from mosaic_opt.jax_internals.releases.names import MOSAIC, MissingName, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.analysis import inferred
from mosaic_passes.ir.ops import element_bits, strides_of

PATCHES = PatchSet("layout inference has no time limit")

_INFER = f"{MOSAIC}.layout_inference:infer_layout"
INFERS = Function(_INFER)
# What MLIR says once inference has given the default layout to a value of a transposed ref.
STRIDED_VECTORS = "most minor memref dim must have unit stride"
# A search that keeps meeting dead ends leaves the rest of the time for what follows it: finding
# the op at fault, or lowering the kernel again with layouts that a rewrite has chosen.
_SHARE_FOR_STALLING = 2 / 3
# With rewrites at hand, such a search gets only these seconds, unless it is known to have an end.
_SECONDS_FOR_DOUBTFUL = 5.0
# What follows is worth so long, even under a shorter limit.
LEAST_SECONDS = 4.0


class TimeLimitExceeded(Exception):
    def __init__(self, seconds: float, spent_on_others: float = 0) -> None:
        super().__init__(f"layout inference did not end within {seconds:g} s")
        self.seconds, self.spent_on_others = seconds, spent_on_others


@dataclasses.dataclass
class _Budget:
    limit: float
    spent: float = 0
    # The fields from here on are about the kernel at hand.
    spent_on_others: float = 0
    is_in_aftermath: bool = False
    # Another search that stalls would end in the same way.
    has_run_out: bool = False

    @property
    def left(self) -> float:
        return max(self.limit, LEAST_SECONDS * self.is_in_aftermath) - self.spent


@dataclasses.dataclass(frozen=True)
class _Run:
    start: float
    search: dead_ends.Search
    # The user's comes first.
    budgets: tuple[_Budget, ...]
    may_rewrite: bool

    def check(self) -> None:
        elapsed, search = time.monotonic() - self.start, self.search
        for budget in self.budgets:
            left = budget.left
            if search.is_stalling:
                left *= _SHARE_FOR_STALLING
                if self.may_rewrite and not search.has_solution:
                    left = 0 if budget.has_run_out else min(left, _SECONDS_FOR_DOUBTFUL)
            if elapsed >= left:
                budget.has_run_out = True
                raise TimeLimitExceeded(self.budgets[0].limit, self.budgets[0].spent_on_others)


_budgets: contextvars.ContextVar[tuple[_Budget, ...]] = contextvars.ContextVar("time", default=())
_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


def limited_to(seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """All the searches inside share the seconds. An enclosing limit stays in force too."""
    return bound(_budgets, (*_budgets.get(), *([] if seconds is None else [_Budget(seconds)])))


def for_kernel(seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """The kernel gets what is left of the limit of a whole call, or else `seconds` of its own."""
    if not (budgets := _budgets.get()):
        return limited_to(seconds)
    call = budgets[0]
    call.spent_on_others, call.is_in_aftermath, call.has_run_out = call.spent, False, False
    return contextlib.nullcontext()


def allow_for_aftermath() -> float | None:
    """Once JAX has failed, extends a short limit. Returns the seconds left."""
    if not (budgets := _budgets.get()):
        return None
    budgets[0].is_in_aftermath = True
    return budgets[0].left


@PATCHES.wrap(_INFER)
@PATCHES.wrap(f"{MOSAIC}:infer_layout")  # JAX 0.10's Pallas calls it by this name.
def _infer_in_time(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    session = current_session()
    with dead_ends.watching() as search:
        run = _Run(time.monotonic(), search, _budgets.get(), bool(session and session.legalize))
        try:
            with bound(_run, run):
                original(*args, **kwargs)
        finally:
            for budget in run.budgets:
                budget.spent += time.monotonic() - run.start


@PATCHES.wrap(f"{MOSAIC}.constraints:_reduce_system_once")
def _check_deadline(original: Callable[..., Any], system: Any) -> Any:
    """Every step of the search passes here."""
    if run := _run.get():
        run.check()
    return original(system)


def is_available() -> bool:
    try:
        return bool(resolve(_INFER))
    except MissingName:
        return False


def lent_to_passes(
    written_for_lane: bool = False, is_stand_in: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Lets them see what it will choose."""
    return inferred.lending(
        inferred.Inference(_infer_on_copy, _can_transfer, _ptx_isa, written_for_lane, is_stand_in)
    )


def _ptx_isa() -> int:
    try:
        extension = resolve(f"{MOSAIC}.fragmented_array:mgpu_lib._mosaic_gpu_ext")
    except MissingName:  # Without its CUDA plugin, JAX takes it to be 0.
        return 0
    return extension._get_ptxas_isa_version()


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


def _can_transfer(
    view: ir.MemRefType, transforms: ir.ArrayAttr, layout: ir.Attribute, optimized: bool
) -> bool:
    # JAX tries the transfer in a function that it inserts, and the kernel has no place for that.
    aside = ir.Module.create()
    # It refuses with many types, and another release may not be asked in this way at all.
    with contextlib.suppress(Exception), ir.InsertionPoint(aside.body):
        smem = resolve(
            f"{MOSAIC}.layout_inference:_extract_smem_transforms_from_custom_transform_attrs"
        )
        registers = resolve(f"{MOSAIC}.layouts:from_layout_attr")(layout)
        transfer = resolve(f"{MOSAIC}.constraints:IsTransferableSmemRegisters")(
            smem(transforms),
            resolve(f"{MOSAIC}.constraints:RegisterLayout")(registers),
            tuple(view.shape),
            tuple(strides_of(view)),
            bitwidth=element_bits(view),
            optimized=optimized,
        )
        return bool(transfer.holds())
    return False
