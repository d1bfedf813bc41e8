"""A contiguous copy of an unswizzled buffer must not overhang its array, except at the very end.

JAX makes such a copy without a tensor map, as one run of bytes. A store that passes the edge of a
row or of a matrix then goes on into the next, and one that starts before the array writes nothing.

A load is such a run only if its `oob_mode` is not `ZEROS`. With `UNDEFINED`, one that starts before
the array loads nothing. With `PROMISE_IN_BOUNDS`, it reads whatever lies around the array.

A copy is reported only if it overhangs whatever the kernel's data.
"""

from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import overhang, tma
from mosaic_passes.analysis.sampling import is_up_to_data, sure_samples
from mosaic_passes.analysis.tiling import as_lowered
from mosaic_passes.hardware.memory_limits import MMA_RULES
from mosaic_passes.ir.buffers import ASYNC_STORE, TMA_COPIES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import outside_warp_map
from mosaic_passes.rules.rule import JAX, Finding, Rule

_FOR_LOADS = "keep the load inside the array, or make it with copy_gmem_to_smem's default oob_mode"


def _sure_starts(op: ir.Operation, kernel: Kernel) -> Iterator[list[int | None]]:
    predicate = getattr(op.opview, "predicate", None)
    starts = tma.gmem_starts(op)
    values = starts if predicate is None else [*starts, predicate]
    for sample in sure_samples(kernel, op, list(map(outside_warp_map, values))):
        if all(sample[len(starts) :]):
            yield list(sample[: len(starts)])


def _effect(op: ir.Operation, copy: tma.TmaCopy, starts: list[int | None]) -> str | None:
    # A start that the data decides is taken to be inside, where a store is wrong all the same.
    if None in starts and op.name != ASYNC_STORE:
        return None
    run = overhang.run_from([start or 0 for start in starts], copy)
    if overhang.promises_bounds(op):
        return "reads outside the array" if run.leaves_array else None
    if run.moved < run.inside:
        return "leaves out the part that is inside too"
    overruns = op.name == ASYNC_STORE and run.moved > run.inside
    return "overwrites other elements of the array" if overruns else None


def sure_overhang(op: ir.Operation, kernel: Kernel) -> Finding | None:
    copy = overhang.contiguous_copy(op, kernel)
    if not copy or is_up_to_data(kernel, op) or not overhang.unproven_bounds(op, copy, kernel):
        return None
    effects = ((starts, _effect(op, copy, starts)) for starts in _sure_starts(op, kernel))
    starts, effect = next((each for each in effects if each[1]), ([], None))
    lowered = as_lowered(op, kernel) if effect else None
    if not lowered or lowered.transforms is None or not lowered.is_bulk:
        return None
    where = ", ".join("?" if start is None else str(start) for start in starts)
    return Finding(
        f"a contiguous {'store' if op.name == ASYNC_STORE else 'load'} at [{where}] overhangs "
        f"{copy.array}, and JAX does not clip it, so it {effect}",
        hint=None if op.name == ASYNC_STORE else _FOR_LOADS,
        buffers=(tma.smem_buffer(op, kernel),),
    )


def once_rewritten(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if tma.MUST_CLIP not in op.attributes:
        return None
    return Finding("a copy may overhang its array, and has no tensor map to clip it any more")


RULE = Rule(
    "tma-overhang",
    candidates=lambda kernel: kernel.ops(*TMA_COPIES),
    check=lambda op, kernel: sure_overhang(op, kernel) or once_rewritten(op, kernel),
    help="store only the part that is inside the array, or pad the array",
    note=f"this is a fault of {JAX}; with a tensor map, the hardware clips every dimension",
    fix="make the copy another way",
    doc=__doc__,
    follows=(*MMA_RULES, "tiling-shape", "tma-alignment", "tma-address", "tma-ignored-start"),
)
