"""The members of a union between which data passes, and whether they agree on where it lies."""

import math

from mosaic_passes.analysis import aliasing, inferred
from mosaic_passes.analysis.aliasing import Passage
from mosaic_passes.hardware.targets import SWIZZLE_ROWS
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms


@derived
def passages(kernel: Kernel) -> list[Passage]:
    """Those that are sure. In a kernel that was written for Lane, all that are possible.

    Such a kernel is lowered under Warpgroup semantics only by a rewrite, which assumes nothing.
    """
    find = aliasing.possible_passages if inferred.is_written_for_lane() else aliasing.sure_passages
    firsts: dict[tuple[Buffer, Buffer], Passage] = {}
    for passage in find(kernel):
        firsts.setdefault((passage.source, passage.reader), passage)
    return list(firsts.values())


def agree(one: Buffer, its: Transforms, other: Buffer, others: Transforms) -> bool:
    """Whether the bytes that they share come in the same order, counted by rows, in both."""
    return _order(one, its) == _order(other, others)


def _order(buffer: Buffer, transforms: Transforms) -> tuple[object, ...]:
    """Equal for buffers that permute SMEM alike."""
    shape, tiling, swizzle = buffer.type.shape, transforms.tiling, transforms.swizzle
    swizzled = (swizzle, buffer.offset % (SWIZZLE_ROWS * swizzle)) if swizzle else None
    if len(tiling) < 2 or list(tiling[1:]) == shape[1 - len(tiling) :]:
        return (swizzled,)  # Such tiles leave the elements in the order of their rows.
    *tile, tile_width = tiling
    *inner, width = shape[1 - len(tiling) :]
    band_bits = math.prod((tile[0], *inner, width, buffer.bits))
    start = buffer.offset * 8 % band_bits
    return swizzled, tile, inner, tile_width * buffer.bits, width * buffer.bits, start
