"""Lets TMEM buffers and layouts of any shape, and scratch in any order, through to the passes.

Every wrapper is inert in a thread that neither legalizes, captures nor dumps.
"""

import contextlib
import contextvars
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import core

from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.session import Mode, current_session
from mosaic_passes.core import releases
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.ops import round_up
from mosaic_passes.rules.memory import scratch_alignment, tmem_budget

PATCHES = PatchSet("a TMEM buffer whose shape Pallas refuses cannot be captured or legalized")

_UNION_COLUMNS = 4
_M64_COLUMNS = 16
# Set while a kernel is built whose barriers the passes will see, wherever they lie.
_may_misplace = contextvars.ContextVar("may_misplace", default=False)
_column_step = contextvars.ContextVar("column_step", default=1)


def is_lenient() -> bool:
    """Whether the passes are to see a kernel that Pallas would refuse."""
    if not (session := current_session()):
        return False
    dumps = session.simulation and session.simulation.dump
    return bool(session.legalize or session.mode is Mode.CAPTURE or dumps)


@PATCHES.wrap(f"{PALLAS}.core:infer_tmem_layout")
def _layout(original: Callable[..., Any], shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """The layout of 128 rows stands in, and tells the passes how the elements are packed."""
    try:
        return original(shape, *args, **kwargs)
    except ValueError:
        if not is_lenient() or len(shape) != 2:
            raise
    return original((TMEM_LANES, TMEM_LANES), *args, **kwargs)


@PATCHES.wrap(f"{PALLAS}.core:ParameterizedLayout.to_mgpu")
def _stated_layout(original: Callable[..., Any], layout: Any, *args: Any, **kwargs: Any) -> Any:
    """Those of a collective MMA of 64 rows take its columns. The next legal number stands in."""
    if is_lenient() and "M64_COLLECTIVE" in layout.layout_cls.name:
        given = dict(zip(("columns", "packing"), layout.args, strict=False), **layout.kwargs)
        if isinstance(columns := given.get("columns"), int) and columns % _M64_COLUMNS:
            layout = layout.layout_cls(**given | {"columns": round_up(columns, _M64_COLUMNS)})
    return original(layout, *args, **kwargs)


@PATCHES.wrap(f"{MOSAIC}.tcgen05:TMEMLayout.cols_in_shape")
def _columns(original: Callable[..., int], layout: Any, shape: Sequence[int], bitwidth: int) -> int:
    """As many as `Buffer.footprint` counts, rounded up as a union expects."""
    try:
        return round_up(original(layout, shape, bitwidth), _column_step.get())
    except ValueError:
        if not is_lenient() or len(shape) != 2:
            raise
    original(layout, layout.base_tile_shape, bitwidth)  # Raises if the type is at fault.
    cells = math.prod(shape) * layout.replication_factor // layout.vector_length
    return round_up(max(cells, 1), TMEM_LANES * _UNION_COLUMNS) // TMEM_LANES


if releases.NUMBERS < (0, 12, 2):

    @PATCHES.wrap(f"{PALLAS}.core:flatten_ref_union")
    def _members(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """JAX rounds up the columns of a union's last member, and then asserts that it has not."""
        session = current_session()
        with bound(_column_step, _UNION_COLUMNS if session and session.legalize else 1):
            return original(*args, **kwargs)


@PATCHES.wrap(f"{MOSAIC}.core:TMEM.__post_init__")
def _scratch_type(original: Callable[..., None], scratch: Any) -> None:
    """That of an `as_gpu_kernel` kernel."""
    try:
        original(scratch)
    except ValueError:
        if not is_lenient() or len(scratch.shape) != 2:
            raise
        vars(whole_tile := copy.copy(scratch))["shape"] = scratch.layout.base_tile_shape
        original(whole_tile)  # Raises if more than the shape is at fault.


@PATCHES.wrap(f"{MOSAIC}.core:_TMEMDialectAlloc.alloc")
def _count_columns(original: Callable[..., int], allocation: Any) -> int:
    """Allocations that do not fit apart may fit as one, so the passes judge their sum."""
    columns, session = original(allocation), current_session()
    is_judged = session and session.target and tmem_budget.RULE.name not in session.rules.off
    return 0 if is_judged and is_lenient() else columns


@PATCHES.wrap(f"{MOSAIC}.core:_launch")
@contextlib.contextmanager
def _launch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    session, is_judged = current_session(), False
    if session and is_lenient() and scratch_alignment.RULE.name not in session.rules.off:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_judged = given.get("lowering_semantics") == core.LoweringSemantics.Warpgroup
    with bound(_may_misplace, is_judged), original(*args, **kwargs) as launched:
        yield launched


@PATCHES.wrap(f"{MOSAIC}.core:_smem_tree_size")
def _scratch_bytes(original: Callable[..., int], buffers: Any) -> int:
    """A barrier that is counted alone has nothing before it."""
    if not _may_misplace.get():
        return original(buffers)
    return sum(map(original, jax.tree.leaves(buffers, is_leaf=lambda x: isinstance(x, core.Union))))
