"""A block's tensor memory: 128 lanes of 512 columns, each cell 32 bits."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mosaic_sim.machine.state import Block
from mosaic_sim.ptx.errors import InvalidAccess, UndefinedBehavior
from mosaic_sim.ptx.types import POISON, Array

if TYPE_CHECKING:
    from mosaic_sim.checks.watchers import TensorWatcher

LANES, COLUMNS = 128, 512
# The lanes that belong to one warp of a warpgroup.
QUARTER = 32
CELL_BYTES = 4
ALL_LANES = slice(None)
Lanes = Array | slice

_LANE_SHIFT = 16


def split_address(address: int) -> tuple[int, int]:
    """Its lane and its column."""
    return divmod(address, 1 << _LANE_SHIFT)


class TensorMemory:
    def __init__(self) -> None:
        self._cells = np.zeros((LANES, COLUMNS), np.uint32)
        # The number of columns in each allocation, by its first.
        self._allocations: dict[int, int] = {}
        # One bit for each column.
        self._allocated = 0
        self.watcher: TensorWatcher | None = None

    def is_free(self, first: int, count: int) -> bool:
        return not self._allocated & _column_bits(first, count)

    def allocate(self, first: int, count: int) -> None:
        self._allocations[first] = count
        self._allocated |= _column_bits(first, count)
        self._cells[:, first : first + count].view(np.uint8).fill(POISON)
        if self.watcher:
            self.watcher.allocate(slice(first, first + count))

    def deallocate(self, address: int, count: int) -> None:
        if self._allocations.get(address) != count:
            raise UndefinedBehavior(
                f"{count} columns at the address {address:#x} are no allocation of tensor memory, "
                f"which has {self.describe()}"
            )
        del self._allocations[address]
        if self.watcher:
            self.watcher.deallocate(slice(address, address + count))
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
        if self.watcher:
            self.watcher.access_cells(cells, values, is_write=False)
        return values

    def scatter(self, cells: Array, values: Array) -> None:
        if self.watcher:
            self.watcher.access_cells(cells, values, is_write=True)
        self._cells.put(cells, values)

    def read(self, lanes: Lanes, columns: slice, is_update: bool = False) -> Array:
        values = self._cells[lanes, columns].copy()
        if self.watcher:
            self.watcher.access_columns(lanes, columns, values, is_write=False, is_update=is_update)
        return values

    def write(self, lanes: Lanes, columns: slice, values: Array) -> None:
        if self.watcher:
            self.watcher.access_columns(lanes, columns, values, is_write=True)
        self._cells[lanes, columns] = values


class Columns(NamedTuple):
    """Some columns that were allocated when an asynchronous operation on them was issued."""

    memory: TensorMemory
    span: slice

    def read(self, lanes: Lanes = ALL_LANES, is_update: bool = False) -> Array:
        """`is_update` if the same operation goes on to write them."""
        return self.memory.read(lanes, self.span, is_update)

    def write(self, lanes: Lanes, values: Array) -> None:
        self.memory.write(lanes, self.span, values)


def columns_at(
    block: Block, address: int, count: int, what: str, lanes: tuple[int, ...] = (0,)
) -> Columns:
    """The `count` columns from `address` on, which must name one of `lanes`."""
    lane, first = split_address(address)
    if lane not in lanes:
        choices = " or ".join(map(str, lanes))
        raise InvalidAccess(
            f"{what} must start at lane {choices} of tensor memory, but starts at lane {lane}"
        )
    memory = block.unit(TensorMemory)
    memory.check(first, count, what)
    return Columns(memory, slice(first, first + count))


def _column_bits(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def _span(first: int, count: int) -> str:
    return f"{first}-{first + count - 1}"
