"""Foresees the bank conflicts of loads and stores, so that a rewrite can lay out its buffers."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES, WARP_THREADS
from mosaic_passes.ir.layouts import Replicated, TiledLayout, Transforms

# The 32 banks serve a line of 128 bytes in one pass, and a swizzle moves its chunks.
_LINE, _CHUNK, _WORD = 128, 16, 4


class Access(NamedTuple):
    """Of a whole value, to or from memory of this `shape`."""

    layout: TiledLayout
    shape: Sequence[int]
    bits: int

    def conflicts(self, transforms: Transforms) -> float:
        """For each element that a thread holds. The first register stands for all."""
        dim, _, length = self.layout.tiled_dims(self.shape)[self.layout.vector_dim]
        is_whole = dim == len(self.shape) - 1 and length * self.bits <= 8 * _CHUNK
        run = length if is_whole else 1
        unit = max(run * self.bits // 8, _WORD)
        width = _LINE // unit
        places = [self._offset(index, transforms) // unit for index in self._lanes()]
        requests = (set(places[first : first + width]) for first in range(0, WARP_THREADS, width))
        passes = (max(collections.Counter(p % width for p in each).values()) for each in requests)
        return sum(count - 1 for count in passes) / run

    def _lanes(self) -> list[list[int]]:
        digits, indices = self.layout.tiled_dims(self.shape), [[0] * len(self.shape)]
        for lane in self.layout.lane_dims:
            dim, stride, size = (0, 0, lane.times) if isinstance(lane, Replicated) else digits[lane]
            indices = [
                [at + step * stride * (d == dim) for d, at in enumerate(index)]
                for index in indices
                for step in range(size)
            ]
        return indices

    def _offset(self, index: list[int], transforms: Transforms) -> int:
        tile = [1] * (len(index) - len(transforms.tiling)) + list(transforms.tiling)
        outer = inner = 0
        for at, size, step in zip(index, self.shape, tile, strict=True):
            outer, inner = outer * (size // step) + at // step, inner * step + at % step
        offset = (outer * math.prod(tile) + inner) * self.bits // 8
        return offset ^ offset // _LINE * _CHUNK % (transforms.swizzle or _CHUNK)


def with_fewest_conflicts(accesses: Sequence[Access]) -> Transforms:
    """For memory that only these reach. If their shapes differ, its order stays row-major."""
    shape, bits = list(accesses[0].shape), accesses[0].bits
    swizzles = [
        swizzle
        for swizzle in sorted(SWIZZLES, reverse=True)
        if all(each.shape[-1] * bits % (8 * swizzle) == 0 for each in accesses)
    ]
    has_bands = len(shape) > 1 and shape[-2] % SWIZZLE_ROWS == 0
    is_tileable = has_bands and all(list(each.shape) == shape for each in accesses)
    # Of equals, the first takes the fewest instructions and registers for its addresses.
    options = [
        Transforms(),
        *(Transforms.for_mma(swizzle, bits) for swizzle in swizzles if is_tileable),
        *(Transforms((8 * swizzle // bits,), swizzle) for swizzle in swizzles),
    ]
    return min(options, key=lambda option: sum(each.conflicts(option) for each in accesses))
