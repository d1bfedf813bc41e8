"""How the registers of four warps hold one matrix for each.

A matrix is cut into tiles of eight rows. In a tile, four consecutive threads share a row, and
each has a run of consecutive columns. Tiles fill the registers downwards first, then across.
"""

import functools
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.masks import WARP, WARPGROUP, WARPS
from mosaic_sim.machine.state import Threads
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

# The threads that share a row.
QUAD = 4
TILE_ROWS = WARP // QUAD


class Fragments(NamedTuple):
    """A permutation between registers x threads x elements and warps x rows x columns."""

    matrix_order: Array
    register_order: Array

    @classmethod
    def at(cls, matrix_order: Array, per_register: int) -> "Fragments":
        inverse = np.argsort(matrix_order, axis=None)
        return cls(matrix_order, inverse.reshape(-1, WARPGROUP * per_register))

    def to_matrices(self, registers: Array) -> Array:
        return registers.take(self.matrix_order)

    def to_registers(self, matrices: Array) -> Array:
        return matrices.take(self.register_order, mode="wrap")


def operand_fragments(rows: int, k: int, bits: int) -> Fragments:
    """For A, or for B with N as its rows. A run fills one register."""
    per_register = max(32 // bits, 1)
    return _tiled(rows, k, per_register, per_register)


def accumulator_fragments(rows: int, n: int, bits: int) -> Fragments:
    """A run has two elements, in one register or in two."""
    return _tiled(rows, n, 2, max(32 // bits, 1))


def require_whole(t: Threads, name: str, width: int = WARP) -> None:
    """Of each warp, or of the warpgroup, all threads or none must be executing."""
    if not t.mask.is_full and (partial := {*np.bincount(t.mask.lanes // width)} - {0, width}):
        raise UndefinedBehavior(
            f"all {width} threads of a {'warp' if width == WARP else 'warpgroup'} must execute "
            f"{name}, but only {min(partial)} do"
        )


@functools.cache
def _tiled(rows: int, columns: int, run: int, per_register: int) -> Fragments:
    warp, row, column = np.ogrid[:WARPS, :rows, :columns]
    tile = column // (QUAD * run) * (rows // TILE_ROWS) + row // TILE_ROWS
    thread = warp * WARP + row % TILE_ROWS * QUAD + column // run % QUAD
    register, element = np.divmod(tile * run + column % run, per_register)
    return Fragments.at((register * WARPGROUP + thread) * per_register + element, per_register)
