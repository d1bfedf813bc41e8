"""Which cells of tensor memory the registers of a `tcgen05.ld` or `st` stand for.

The ISA has only figures. These follow CuTe's copy traits for SM100_TMEM_LOAD.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.tensor_memory import COLUMNS, QUARTER, split_address
from mosaic_sim.ptx.errors import InvalidAccess
from mosaic_sim.ptx.types import Array


class Shape(NamedTuple):
    lanes: int
    # For each thread, and each repetition that `.num` asks for.
    registers: int
    # From a thread of the warp and the index of a register to a lane and a column.
    place: Callable[[Array, Array], tuple[Array, Array]]


SPLIT_SHAPE = "16x32bx2"
SHAPES = {
    "32x32b": Shape(32, 1, lambda t, r: (t, r)),
    "16x64b": Shape(16, 1, lambda t, r: (t // 4 + t % 2 * 8, 2 * r + t // 2 % 2)),
    "16x128b": Shape(16, 2, lambda t, r: (t // 4 + r % 2 * 8, r // 2 * 4 + t % 4)),
    "16x256b": Shape(16, 4, lambda t, r: (t // 4 + r // 2 % 2 * 8, r // 4 * 8 + t % 4 * 2 + r % 2)),
    SPLIT_SHAPE: Shape(16, 1, lambda t, r: (t % 16, r)),
}


class Fragment(NamedTuple):
    shape: str
    registers: int
    # Whether each register is the low halves of two neighbouring cells.
    is_packed: bool
    # How many columns the second half of the warp lies beyond the first, for SPLIT_SHAPE.
    split: int


class Access(NamedTuple):
    # For `TensorMemory.gather`: by half if packed, by register, and by executing thread.
    cells: Array
    # The first column and the number of columns of each run that is touched.
    runs: set[tuple[int, int]]


@functools.lru_cache(maxsize=512)
def access_of(fragment: Fragment, addresses: tuple[tuple[int, int], ...]) -> Access:
    """`addresses` pairs each executing warp with its address."""
    shape, thread = SHAPES[fragment.shape], np.arange(WARP)
    lane, column = shape.place(thread, np.arange(fragment.registers)[:, None])
    if fragment.is_packed:
        column = np.stack([2 * column, 2 * column + 1])
    width = int(column.max()) + 1
    relative = lane * COLUMNS + column + thread // (WARP // 2) * fragment.split
    cells, runs = [], set()
    for warp, address in addresses:
        first_lane, first_column = split_address(address)
        cells.append(relative + _own_lane(warp, first_lane, shape.lanes) * COLUMNS + first_column)
        runs |= {(first_column, width), (first_column + fragment.split, width)}
    return Access(np.concatenate(cells, axis=-1), runs)


def _own_lane(warp: int, lane: int, count: int) -> int:
    """The first of `count` lanes that `warp` reaches through an address with `lane`.

    JAX gives every warp an address in the first quarter, and relies on each getting its own.
    """
    quarter, within = divmod(lane, QUARTER)
    if quarter not in (0, warp):
        raise InvalidAccess(
            f"warp {warp} of a warpgroup can reach lanes {QUARTER * warp}-"
            f"{QUARTER * (warp + 1) - 1} of tensor memory, but not lane {lane}"
        )
    if within % count:
        raise InvalidAccess(
            f"an access to {count} lanes of tensor memory must start at a multiple of {count}, "
            f"but starts at lane {lane}"
        )
    return QUARTER * warp + within
