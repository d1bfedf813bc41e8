"""Passes values through SMEM at the edge of a region, so that padding stops there."""

import operator

from jaxlib.mlir import ir

from mosaic_passes.analysis.reductions import scratch_bytes, uses_scratch
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import SLICE_SMEM
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, integer_attribute, size_in_bytes, uses
from mosaic_passes.rewrites.common.allocator import Allocator, Block
from mosaic_passes.rewrites.common.staging import Staging


def cut(crossings: list[ir.Operation], kernel: Kernel) -> None:
    """The first operand of each op is stored, and loaded again."""
    if not crossings:
        return
    _free_unused_scratch(kernel)
    allocator, stagings = Allocator(kernel), {}
    # The largest first, so that the others share its memory.
    for op in sorted(crossings, key=lambda op: -size_in_bytes(op.operands[0].type)):
        like = op.operands[0].type
        stagings[op] = Staging(allocator, like.shape, like.element_type)
        stagings[op].transforms = _widest_tiles(stagings[op].type)
    allocator.require_fit()
    allocator.commit()
    for op, staging in list(stagings.items()):
        with ir.InsertionPoint(op), op.location:
            op.operands[0] = staging.convert(op.operands[0], None)
    kernel.refresh()


def _widest_tiles(tile: ir.MemRefType) -> Transforms:
    """A swizzle suits both the side that takes the tile as it is, and the transposed one."""
    bits = element_bits(tile)
    options = (Transforms.for_mma(swizzle, bits) for swizzle in sorted(SWIZZLES, reverse=True))
    fitting = (
        each
        for each in options
        if tile.rank == 2 and not any(map(operator.mod, tile.shape, each.tiling))
    )
    return next(fitting, Transforms())


def _free_unused_scratch(kernel: Kernel) -> None:
    """Pallas reserves memory for every reduction, and one along the rows needs none.

    Kernels of this kind fill SMEM with stages, so the staging memory is paid for with that.
    """
    reductions = [op for op in kernel.reductions if "offset" in op.attributes]
    spans = {(integer_attribute(op, "offset"), scratch_bytes(op)) for op in reductions}
    number, total = kernel.smem_size_operand, kernel.smem_bytes
    if len(spans) != 1 or number is None or total is None:
        return
    scratch = Block(*spans.pop())
    # Pallas first takes one unused slice that spans all its buffers.
    buffers = [buffer for buffer in kernel.buffers(SLICE_SMEM) if any(map(uses, buffer.roots))]
    if (
        scratch.size % (SWIZZLE_ROWS * max(SWIZZLES))
        or any(uses_scratch(op, kernel) for op in reductions)
        or any(scratch.overlaps(buffer.offset, buffer.end) for buffer in buffers)
        or any(uses(op.result) for op in kernel.ops("gpu.dynamic_shared_memory"))
    ):
        return
    for op in reductions:
        del op.attributes["offset"]
    for op in kernel.ops(SLICE_SMEM):
        if (offset := integer_attribute(op, "offset")) >= scratch.end:
            Block(offset - scratch.size, 0).place(op)
    launch = kernel.root
    with ir.InsertionPoint(launch):
        launch.operands[number] = constant(launch.operands[number].type, total - scratch.size)
    kernel.refresh()
