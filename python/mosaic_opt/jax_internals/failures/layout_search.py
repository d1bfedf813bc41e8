"""Finds the op at which layout inference fails, and a change that gets JAX past it."""

from collections.abc import Iterator
from typing import Any

from jax.experimental.mosaic.gpu import fragmented_array as fa
from jax.experimental.mosaic.gpu import layouts
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures.layout_trials import Cast, Change, Trials, refused_steps
from mosaic_passes.ir import buffers, views
from mosaic_passes.ir.mma import MMA, TCGEN05_MMA, WGMMA
from mosaic_passes.ir.ops import array_attribute, attribute_value, format_shape, producer
from mosaic_passes.ir.vectors import LAYOUT_CAST
from mosaic_passes.rules.layout.wording import array_of

# The ops that propose layouts to the search, also for the ops before them.
_PROPOSERS = {
    LAYOUT_CAST,
    WGMMA,
    TCGEN05_MMA,
    MMA,
    buffers.LOAD_TMEM,
    buffers.STORE_TMEM,
    buffers.CUSTOM_PRIMITIVE,
    views.WITH_TRANSFORMS,
}
_PROPOSERS_TRIED = 4
_TRANSFERS = (buffers.VECTOR_LOAD, buffers.VECTOR_STORE, buffers.ASYNC_STORE_SMEM)
# By their names in `plgpu.Layout`, the most common first.
_LAYOUTS = {
    "WGMMA": fa.WGMMA_LAYOUT,
    "TCGEN05": fa.TCGEN05_LAYOUT,
    "WGMMA_TRANSPOSED": fa.WGMMA_TRANSPOSED_LAYOUT,
    "TCGEN05_TRANSPOSED": fa.TCGEN05_TRANSPOSED_LAYOUT,
    "TCGEN05_TMEM_NATIVE": fa.TMEM_NATIVE_LAYOUT,
    "WGMMA.reduce(1)": fa.WGMMA_LAYOUT.reduce((1,)),
    "WGMMA.reduce(0)": fa.WGMMA_LAYOUT.reduce((0,)),
}


def layout_name(layout: Any) -> str:
    if name := next((name for name, known in _LAYOUTS.items() if known == layout), None):
        return name
    if isinstance(layout, fa.TiledLayout):
        return f"TILED ({format_shape(layout.base_tile_shape)} tiles)"
    return "WG_STRIDED" if isinstance(layout, fa.WGStridedFragLayout) else "WG_SPLAT"


def first_failing_step(
    trials: Trials, change: Change, solved: int, *, or_stalling: bool
) -> int | None:
    """The step after the longest prefix with a solution.

    The first `solved` steps are known to have one. With `or_stalling`, a long search is a failure.
    """
    count = len(trials.steps)

    def solves(length: int) -> bool:
        return trials.run(length, change).solved

    while solved < count:
        failing = count
        while failing - solved > 1:
            middle = (solved + failing) // 2
            solved, failing = (middle, failing) if solves(middle) else (solved, middle)
        # A prefix can also fail because the op that proposes its layouts comes later.
        later = (n + 1 for n in range(failing, count - 1) if trials.steps[n].name in _PROPOSERS)
        if longer := next(filter(solves, list(later)[:_PROPOSERS_TRIED]), None):
            solved = longer
            continue
        trial = trials.run(failing, change)
        if trial.solved:
            return min(refused_steps(trial), default=None) if change.casts else None
        return None if trial.timed_out and not or_stalling else solved
    return None


def operand_layout(trials: Trials, step: int, change: Change) -> str | None:
    """The layout that the steps before `step` give to its first operand in registers."""
    value = array_of(trials.steps[step])
    source = None if value is None else producer(value)
    if source is None or source not in trials.steps[:step]:
        return None
    trial = trials.run(step, change)
    if not trial.solved:
        return None
    arrays: list[object] = [r for r in source.results if isinstance(r.type, ir.VectorType)]
    inferred = array_attribute(trial.steps[trials.steps.index(source)], "out_layouts")
    return layout_name(layouts.from_layout_attr(inferred[arrays.index(value)]))


def find_change(trials: Trials, step: int, length: int, earlier: Change) -> Change | None:
    """Adds to `earlier` what `step` needs so that JAX lowers the first `length` steps."""
    transfers = frozenset(
        number
        for number, op in enumerate(trials.steps[:length])
        if op.name in _TRANSFERS and attribute_value(op, "optimized") is not False
    )
    for casts in _candidates(trials.steps[step], step, transfers):
        change = Change(earlier.casts + casts, transfers)
        if _works(trials, length, change):
            return _fewest(trials, length, change, sorted(transfers - earlier.unoptimized))
    return None


def _candidates(
    op: ir.Operation, step: int, transfers: frozenset[int]
) -> Iterator[tuple[Cast, ...]]:
    if step in transfers:
        yield ()
    if (value := array_of(op)) is None:
        return
    for layout in _LAYOUTS.values():
        tile, shape = layout.base_tile_shape, value.type.shape
        if len(tile) <= len(shape) and not any(
            size % part for size, part in zip(shape[-len(tile) :], tile, strict=True)
        ):
            yield (Cast(step, layout),)


def _works(trials: Trials, length: int, change: Change) -> bool:
    trial = trials.run(length, change)
    return trial.solved and not refused_steps(trial)


def _fewest(trials: Trials, length: int, change: Change, suspects: list[int]) -> Change:
    """`change`, less the `suspects` that need not be unoptimized."""
    without = Change(change.casts, change.unoptimized.difference(suspects))
    if not suspects or _works(trials, length, without):
        return without
    if len(suspects) == 1:
        return change
    half = len(suspects) // 2
    rest = _fewest(trials, length, change, suspects[:half])
    return _fewest(trials, length, rest, suspects[half:])
