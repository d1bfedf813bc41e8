"""A block's tensor memory: 128 lanes of 512 or 576 columns, each cell 32 bits."""

from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.events import Events
from mosaic_sim.ptx.errors import InvalidAccess, UndefinedBehavior
from mosaic_sim.ptx.types import POISON, Array

LANES, COLUMNS = 128, 576
# What allocations can share. Only sm_107 has the rest, for one allocation that takes them all.
SHARED_COLUMNS = 512
# The lanes that belong to one warp of a warpgroup.
QUARTER = 32
CELL_BYTES = 4
ALL_LANES = slice(None)
Lanes = Array | slice

_LANE_SHIFT = 16


def split_address(address: int) -> tuple[int, int]:
    """Its lane and its column."""
    return divmod(address, 1 << _LANE_SHIFT)


class Allocated(NamedTuple):
    columns: slice


class Freed(NamedTuple):
    columns: slice


class CellsAccessed(NamedTuple):
    """By warps, each in its own quarter of the lanes. A handler may change what is read."""

    # Each is `lane * COLUMNS + column`.
    cells: Array
    values: Array
    is_write: bool


class ColumnsAccessed(NamedTuple):
    """By an asynchronous operation. A handler may change what is read."""

    lanes: Lanes
    columns: slice
    values: Array
    is_write: bool
    # Whether it is a read, and the same operation goes on to write there.
    is_update: bool = False


class MmaRunning(NamedTuple):
    """The operation that is completing is a `tcgen05.mma` with this accumulator."""

    blocks: int
    m: int
    n: int
    lane: int
    column: int

    def __str__(self) -> str:
        pair = " on a pair of blocks" * (self.blocks > 1)
        return f"{self.m}x{self.n}{pair} at lane {self.lane}, column {self.column}"


class TensorMemory:
    def __init__(self) -> None:
        self._cells = np.zeros((LANES, COLUMNS), np.uint32)
        # The number of columns in each allocation, by its first.
        self._allocations: dict[int, int] = {}
        # One bit for each column.
        self._allocated = 0
        self.events = Events()

    def is_free(self, first: int, count: int) -> bool:
        return not self._allocated & _column_bits(first, count)

    def allocate(self, first: int, count: int) -> None:
        self._allocations[first] = count
        self._allocated |= _column_bits(first, count)
        self._cells[:, first : first + count].view(np.uint8).fill(POISON)
        self.events.emit(Allocated(slice(first, first + count)))

    def deallocate(self, address: int, count: int) -> None:
        if self._allocations.get(address) != count:
            raise UndefinedBehavior(
                f"{count} columns at the address {address:#x} are no allocation of tensor memory, "
                f"which has {self.describe()}"
            )
        del self._allocations[address]
        self.events.emit(Freed(slice(address, address + count)))
        self._allocated &= ~_column_bits(address, count)

    def describe(self) -> str:
        spans = [_span(*allocation) for allocation in sorted(self._allocations.items())]
        return f"columns {', '.join(spans)} allocated" if spans else "nothing allocated"

    def check(self, first: int, count: int, what: str) -> None:
        if _column_bits(first, count) & ~self._allocated:
            raise InvalidAccess(
                f"{what} takes columns {_span(first, count)} of tensor memory, "
                f"which has {self.describe()}"
            )

    def gather(self, cells: Array) -> Array:
        """`cells` are `lane * COLUMNS + column`, for columns that have passed `check`."""
        values = self._cells.take(cells)
        if self.events:
            self.events.emit(CellsAccessed(cells, values, False))
        return values

    def scatter(self, cells: Array, values: Array) -> None:
        if self.events:
            self.events.emit(CellsAccessed(cells, values, True))
        self._cells.put(cells, values)

    def columns_at(
        self, address: int, count: int, what: str, lanes: tuple[int, ...] = (0,)
    ) -> "Columns":
        """The `count` columns from `address` on, which must name one of `lanes`."""
        lane, first = split_address(address)
        if lane not in lanes:
            choices = " or ".join(map(str, lanes))
            raise InvalidAccess(
                f"{what} must start at lane {choices} of tensor memory, but starts at lane {lane}"
            )
        self.check(first, count, what)
        return Columns(self._cells, self.events, slice(first, first + count))


class Columns(NamedTuple):
    """Some columns that were allocated when an asynchronous operation on them was issued."""

    cells: Array
    events: Events
    span: slice

    def read(self, lanes: Lanes = ALL_LANES, is_update: bool = False) -> Array:
        values = self.cells[lanes, self.span]
        values = values if is_update else values.copy()
        if self.events:
            self.events.emit(ColumnsAccessed(lanes, self.span, values, False, is_update))
        return values

    def write(self, lanes: Lanes, values: Array) -> None:
        if self.events:
            self.events.emit(ColumnsAccessed(lanes, self.span, values, True))
        self.cells[lanes, self.span] = values


def _column_bits(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def _span(first: int, count: int) -> str:
    return f"{first}-{first + count - 1}"
