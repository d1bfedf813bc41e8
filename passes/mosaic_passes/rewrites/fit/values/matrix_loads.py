"""Loads a padded value with `ldmatrix`, from as few addresses as it can.

An address costs an instruction for each stage of a buffer, but a constant offset from one is free.
"""

import functools
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.fit.values.placement import Placement, Run

# `ldmatrix` loads up to four matrices of eight rows.
MATRIX_ROWS = 8
_COUNTS, _WARP_LANES = (4, 2, 1), 32


def load_matrices(
    addressing: Addressing, placement: Placement, dim: int, rows: int
) -> Iterator[tuple[Run, ir.Value]]:
    """Emits a word for each register. The author's `rows` lie along `dim`.

    A warp cannot leave out rows, so a lane whose row is padding reads an earlier lane's.
    """
    thread = Index(emit.thread_in_warpgroup())
    offsets = placement.offsets(thread // _WARP_LANES * _WARP_LANES)
    offsets[dim] += thread % MATRIX_ROWS

    @functools.cache
    def pointer(positions: tuple[tuple[int, ...], ...], last_rows: tuple[int, ...]) -> ir.Value:
        matrix, index = thread // MATRIX_ROWS % len(positions), list(offsets)
        index[dim] = Index(arith.minui(offsets[dim].value, matrix.select(last_rows).value))
        starts = map(matrix.select, zip(*positions, strict=True))
        return addressing.pointer(
            [(i + start).value for i, start in zip(index, starts, strict=True)]
        )

    def last_row(run: Run) -> int:
        return max(row for row in placement.reach[dim] if run.position[dim] + row < rows)

    runs = [run for each in placement.runs(placement.vector_length).values() for run in each]
    runs.sort(key=lambda run: (run.position[dim], run.position))
    for batch in _batches(runs):
        corner = [min(along) for along in zip(*(run.position for run in batch), strict=True)]
        shift = addressing.whole_tiles(corner)
        positions = tuple(tuple(map(int.__sub__, run.position, shift)) for run in batch)
        start = pointer(positions, tuple(map(last_row, batch)))
        words = emit.load_matrices(addressing.shifted(start, shift), len(batch))
        yield from zip(batch, words, strict=True)


def _batches(runs: Sequence[Run]) -> Iterator[Sequence[Run]]:
    while runs:
        count = next(count for count in _COUNTS if count <= len(runs))
        yield runs[:count]
        runs = runs[count:]
