"""A copy must start at 0 along a dimension of the array that is one element, or one tile, long.

Any other start lies outside the array, where TMA reads zeros and writes nothing. But JAX leaves
such a dimension out of the tensor map, and its start with it. So the copy moves the array's own
elements instead, and JAX compiles it without complaint. Where the buffer states no transforms, its
tiles are those that layout inference gives it.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.integers import Facts, facts_of
from mosaic_passes.analysis.sampling import samples, values_taken
from mosaic_passes.analysis.tiling import as_lowered
from mosaic_passes.hardware.memory_limits import MMA_RULES
from mosaic_passes.ir.buffers import TMA_COPIES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import outside_warp_map, producer
from mosaic_passes.rules.rule import JAX, Finding, Rule


def _may_be_outside(index: ir.Value, size: int, kernel: Kernel) -> bool:
    """Cheap beside following the loops and conditions around a copy."""
    if facts_of(index, kernel) == Facts.of_constant(0):
        return False
    while (op := producer(index)) and op.name == "arith.index_cast":
        index = outside_warp_map(op.operands[0])
    if op is None:
        return True
    return any(at and abs(at) >= size for at in values_taken(kernel, index))


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    copy, indices = tma.tma_copy(op, kernel), tma.gmem_starts(op)
    if not copy or len(indices) != len(copy.lengths):
        return None
    for axis, (size, length) in enumerate(zip(copy.gmem_shape, copy.lengths, strict=True)):
        index = outside_warp_map(indices[axis])
        if abs(length) < size or not _may_be_outside(index, size, kernel):
            continue
        outside = (at for [at] in samples(kernel, op, [index]) if at and abs(at) >= size)
        # Only now, since it may take layout inference.
        if (start := next(outside, None)) and axis in (as_lowered(op, kernel) or copy).ignored_axes:
            return Finding(
                f"a TMA copy starts at {start} along dimension {axis} of {copy.array}, outside it, "
                "and JAX starts it at 0 instead",
                buffers=(tma.smem_buffer(op, kernel),),
            )
    return None


RULE = Rule(
    "tma-ignored-start",
    candidates=lambda kernel: kernel.ops(*TMA_COPIES),
    check=_check,
    help="skip the copy with pl.when where it lies outside the array, or make the array longer",
    note=f"this is a fault of {JAX}; the hardware checks the bounds of every dimension",
    fix="make the copy another way",
    doc=__doc__,
    follows=(*MMA_RULES, "tiling-shape", "tma-alignment", "tma-address"),
)
