"""Gives each thread its registers of a `wgmma`'s operands, as `mma.sync` takes them.

An instruction takes 32 bytes of K, as matrices of 8 rows and 16 bytes. `ldmatrix` loads four:

        LHS       K                 RHS       K
              +---+---+                   +---+---+
              | 0 | 2 |                   | 0 | 1 |   for one instruction
           M  +---+---+                N  +---+---+
              | 1 | 3 |                   | 2 | 3 |   for the next
              +---+---+                   +---+---+
"""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware.mma_limits import K_STEP_BYTES
from mosaic_passes.hardware.product import LHS, Product
from mosaic_passes.hardware.targets import WARP_THREADS
from mosaic_passes.ir.layouts import WGMMA_8_BIT_LAYOUT, WGMMA_LAYOUT, TiledLayout
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.element_types.regrouping import tf32_factor
from mosaic_passes.rewrites.fit.values.assembly import Fragments
from mosaic_passes.rewrites.fit.values.matrix_loads import MATRIX_ROWS

_WARP_ROWS = 16
# A place along M or N, and one along K.
_Place = tuple[int, int]


def lhs_layout(product: Product) -> TiledLayout:
    return WGMMA_8_BIT_LAYOUT if product.lhs.bits == 8 else WGMMA_LAYOUT


def _half_step(product: Product) -> int:
    return product.lhs.elements_in(K_STEP_BYTES // 2)


def _lhs_quarters(product: Product) -> tuple[_Place, ...]:
    return tuple((row, k) for k in (0, _half_step(product)) for row in (0, MATRIX_ROWS))


class InRegisters:
    """An LHS. `wgmma` and `mma.sync` keep the same elements in each thread."""

    def __init__(self, matrix: ir.Value, product: Product) -> None:
        self._fragments, self._product = Fragments(matrix, lhs_layout(product)), product

    def lhs(self, m: int, k: int) -> list[ir.Value]:
        if self._product.lhs.bits == 32:
            return tf32_factor(self._fragments, m, k)
        return self._fragments.words(*((m + i, k + j) for i, j in _lhs_quarters(self._product)))


class InSmem:
    """An address costs an instruction for each stage, so whole tiles are constant offsets."""

    def __init__(self, addressing: Addressing, product: Product, number: int) -> None:
        self._addressing, self._product, self._number = addressing, product, number
        self._pointers: dict[tuple[_Place, ...], ir.Value] = {}

    def lhs(self, m: int, k: int) -> list[ir.Value]:
        return self._load((m, k), _lhs_quarters(self._product))

    def rhs(self, columns: Sequence[int], k: int) -> list[list[ir.Value]]:
        """For the one or two instructions that begin at these columns."""
        halves = 0, _half_step(self._product)
        words = self._load((columns[0], k), [(n - columns[0], j) for n in columns for j in halves])
        return [words[first : first + 2] for first in range(0, len(words), 2)]

    def _load(self, corner: _Place, matrices: Sequence[_Place]) -> list[ir.Value]:
        order: slice = slice(None, None, 1 if self._number == LHS else -1)
        shift = self._addressing.whole_tiles(list(corner)[order])
        row, k = (at - whole for at, whole in zip(corner, shift[order], strict=True))
        starts = tuple((row + i, k + j) for i, j in matrices)
        is_k_major = self._product.is_k_major(self._number)
        if starts not in self._pointers:
            thread = Index(emit.thread_in_warpgroup())
            matrix = thread // MATRIX_ROWS % len(starts)
            index = [matrix.select(along) for along in zip(*starts, strict=True)]
            index[0 if is_k_major else 1] += thread % MATRIX_ROWS
            if self._number == LHS:
                index[0] += thread // WARP_THREADS * _WARP_ROWS
            self._pointers[starts] = self._addressing.pointer([i.value for i in index[order]])
        pointer = self._addressing.shifted(self._pointers[starts], shift)
        return emit.load_matrices(pointer, len(starts), transposed=not is_k_major)
