"""Where a view or a copy starts, and whether that is aligned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis.integers import Facts, facts_of
from mosaic_passes.analysis.sampling import samples
from mosaic_passes.hardware.targets import SWIZZLE_ROWS
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import strides_of
from mosaic_passes.ir.views import View


class Offset(NamedTuple):
    """In bits: `constant`, plus each index times its stride."""

    constant: int = 0
    terms: tuple[tuple[ir.Value, int], ...] = ()

    def remainder(self, size: int, kernel: Kernel) -> int | None:
        """In bits, by `size` bytes. None if it varies, or may."""
        total = Facts.of_constant(self.constant)
        for index, stride in self._terms_off(size):
            total = total.plus(facts_of(index, kernel).times(Facts.of_constant(stride)))
        return total.remainder_by(8 * size)

    def is_aligned(self, size: int, kernel: Kernel) -> bool:
        """Whether it is surely a multiple of `size` bytes."""
        return self.remainder(size, kernel) == 0

    def misalignment(self, size: int, op: ir.Operation, kernel: Kernel) -> float | None:
        """By how many bytes it is past a multiple of `size`, at some time that `op` runs.

        0 if it never is, and None if there is no telling, as when that depends on the data.
        """
        if (always := self.remainder(size, kernel)) == 0:
            return 0
        terms = self._terms_off(size)
        for sample in samples(kernel, op, [index for index, _ in terms]):
            parts = [i * s for i, (_, s) in zip(sample, terms, strict=True) if i is not None]
            found = (self.constant + sum(parts)) % (8 * size) if None not in sample else always
            if found != 0:
                return found and found / 8
        return 0

    def _terms_off(self, size: int) -> list[tuple[ir.Value, int]]:
        return [(index, stride) for index, stride in self.terms if stride % (8 * size)]


def view_offset(buffer: Buffer, view: View, may_be_tiled: bool = True) -> Offset | None:
    """From the start of SMEM, or of an array that comes from elsewhere. None after a reshape."""
    if not view.is_traced:
        return None
    shape = buffer.type.shape
    # If inference tiles the buffer, columns move further than they would without.
    may_be_tiled &= len(shape) > 1 and shape[-2] % SWIZZLE_ROWS == 0
    tiling = buffer.transforms.tiling if buffer.transforms else (SWIZZLE_ROWS, 1) * may_be_tiled
    strides = [stride * buffer.bits for stride in _tiled_strides(strides_of(buffer.type), tiling)]
    pairs = list(zip(view.extents, strides, strict=True))
    return Offset(
        (8 * buffer.offset if buffer.slices else 0) + sum(e.start * stride for e, stride in pairs),
        tuple((index, stride) for extent, stride in pairs for index in extent.dynamic),
    )


def _tiled_strides(strides: Sequence[int], tiling: Sequence[int]) -> list[int]:
    """For each element along a dimension, in a view that starts between tiles."""
    first = len(strides) - len(tiling)
    return [stride * math.prod(tiling[: max(d - first, 0)]) for d, stride in enumerate(strides)]
