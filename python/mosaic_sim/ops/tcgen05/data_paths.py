"""Where the matrices of an MMA lie in one block's tensor memory.

The ISA has only figures. These follow CuTe's `tmem_frg`, `tmem_e_frg` and `tmem_sf_frg`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.state import Block
from mosaic_sim.machine.tensor_memory import CELL_BYTES, LANES, QUARTER, Columns, split_address
from mosaic_sim.ops.tcgen05.instruction_descriptor import Factor, Form, Mma
from mosaic_sim.ptx.elements import BITS, from_containers, unpack
from mosaic_sim.ptx.errors import UndefinedBehavior, Unsupported
from mosaic_sim.ptx.types import Array

# Reads a matrix, when the MMA runs.
Source = Callable[[], Array]

_HALF_QUARTER = QUARTER // 2
_CELL_BITS = 8 * CELL_BYTES
# The scales of 128 rows take this many columns.
_SCALE_TILE = LANES // QUARTER


class DataPath(NamedTuple):
    # The rows of A and D in one block.
    rows: int
    # 2 if the second half of D's columns lies below the first, from lane 64 on.
    folds: int
    # The lane of D's address, which A's and the metadata's must share.
    first_lane: int
    # The lane of each row of D as it is folded.
    lanes: Array

    def fold(self, matrix: Array) -> Array:
        return matrix if self.folds == 1 else np.vstack(np.hsplit(matrix, self.folds))

    def unfold(self, matrix: Array) -> Array:
        return np.hstack(np.vsplit(matrix, self.folds))

    def columns(self, block: Block, address: int, count: int, what: str) -> Columns:
        return block.tensor.columns_at(address, count, what, (self.first_lane,))


def data_path(mma: Mma, form: Form, d_address: int) -> DataPath:
    rows = mma.m // form.blocks
    folds = LANES // rows if form.blocks == 2 and not form.is_sparse else 1
    is_upper = rows * folds < LANES and split_address(d_address)[0] == _HALF_QUARTER
    return _data_path(rows, folds, _HALF_QUARTER * is_upper)


@functools.cache
def _data_path(rows: int, folds: int, first_lane: int) -> DataPath:
    quarter, within = np.divmod(np.arange(rows * folds), rows * folds * QUARTER // LANES)
    return DataPath(rows, folds, first_lane, first_lane + quarter * QUARTER + within)


def matrix_a(block: Block, address: int, mma: Mma, path: DataPath, stored: int) -> Source:
    """The codes of A, which has `stored` elements in a row."""
    if not mma.a.is_k_major:
        raise UndefinedBehavior("an A in tensor memory cannot be transposed")
    columns = path.columns(block, address, stored * mma.bits // _CELL_BITS, "the matrix A")
    bits = BITS[mma.a.type]

    def read() -> Array:
        copies = columns.read(path.lanes).reshape(path.folds, path.rows, -1)
        codes = unpack(_one_copy(copies, "the matrix A").view(np.uint8), mma.bits)
        return codes if bits == mma.bits else from_containers(codes, bits)

    return read


def metadata(block: Block, address: int, mma: Mma, path: DataPath) -> Source:
    """The nibbles of each row of a sparse A."""
    if address % 2 or mma.selector > 1:
        raise Unsupported(
            "the simulator does not model sparse metadata at an odd column, or selectors 2 and 3"
        )
    is_wide = mma.bits >= 16
    width = 1 if is_wide else 4 if mma.has_fine_sparsity else 2
    columns = path.columns(block, address + mma.selector, width, "the metadata")

    def read() -> Array:
        nibbles = unpack(columns.read(path.lanes).view(np.uint8), 4)
        if not is_wide:
            return nibbles
        # Rows i and i + 8 share two cells: lane i has the first half of both, lane i + 8 the rest.
        return nibbles.reshape(-1, 2, 8, 2, 4).swapaxes(1, 3).reshape(path.rows, -1)

    return read


def scales(block: Block, address: int, mma: Mma, path: DataPath, factor: Factor) -> Source:
    """The codes of the scales, with a row for each of the block's rows of A or for all of B's.

    Each quarter of the lanes has its own copy of those that it needs, 32 rows to a column.
    """
    what, count = f"the scale matrix of {factor.name}", mma.scale_count
    if factor == mma.a and mma.has_scales_by_lane:
        end = factor.scale_id + count
        own = path.columns(block, address, -(-end // CELL_BYTES), what)
        return lambda: own.read(path.lanes).copy().view(np.uint8)[:, factor.scale_id : end]
    folds, rows = (1, path.rows) if factor == mma.a else (path.folds, mma.n // path.folds)
    width, end = -(-rows // QUARTER), factor.scale_id + count
    # With K = 96, the scales of a row may go on in the next tile.
    stride = -(-width // _SCALE_TILE) * _SCALE_TILE
    tiles = [
        path.columns(block, address + tile * stride, width, what)
        for tile in range(-(-end // CELL_BYTES))
    ]

    def read() -> Array:
        cells = np.stack([tile.read() for tile in tiles], axis=-1)
        codes = cells.view(np.uint8)[..., factor.scale_id : end]
        by_fold = codes.reshape(folds, -1, QUARTER, width, count)
        copies = by_fold.transpose(1, 0, 3, 2, 4).reshape(-1, folds, width * QUARTER, count)
        return _one_copy(copies[:, :, :rows], what).reshape(-1, count)

    return read


def _one_copy(copies: Array, what: str) -> Array:
    if len(copies) > 1 and (copies != copies[0]).any():
        raise UndefinedBehavior(
            f"{what} needs {len(copies)} equal copies across the lanes of tensor memory, "
            "but they differ"
        )
    return copies[0]
