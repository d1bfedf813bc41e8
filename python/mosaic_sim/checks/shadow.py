"""The last accesses to each cell of a memory, and the search for one that is not ordered."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.order import ACTOR, ATOMIC
from mosaic_sim.types import Array


class Access(NamedTuple):
    # Each row stands for `width` consecutive cells.
    rows: Array
    width: int
    low: int
    high: int
    # One row for each warp that takes part, and for each of `rows` which warp that is.
    clocks: Array
    owners: Array | None
    stamps: Array


class _Readers:
    def __init__(self, cells: int) -> None:
        self.stamps = np.zeros(cells, np.int64)
        self.low, self.high = cells, 0


class Shadow:
    """Of the reads by one group of actors, such as a warpgroup, a cell keeps only the last."""

    def __init__(self, cells: int) -> None:
        self._writes = np.zeros(cells, np.int64)
        self._readers: dict[Hashable, _Readers] = {}

    def refine(self, factor: int) -> None:
        """Splits every cell."""
        self._writes = self._writes.repeat(factor)
        for readers in self._readers.values():
            readers.stamps = readers.stamps.repeat(factor)
            readers.low, readers.high = readers.low * factor, readers.high * factor

    def forget(self, rows: Array, width: int) -> None:
        for stamps in (self._writes, *(readers.stamps for readers in self._readers.values())):
            stamps.reshape(-1, width)[rows] = 0

    def unordered_writes(self, access: Access, clocks: Array) -> tuple[Array, Array] | None:
        """Which cells have a write that `clocks` do not know of, and all the cells' stamps."""
        return _unordered(self._writes, access, clocks)

    def unordered_reads(self, access: Access, clocks: Array) -> Iterator[tuple[Array, Array]]:
        for readers in self._readers.values():
            is_near = readers.low < access.high and access.low < readers.high
            if is_near and (found := _unordered(readers.stamps, access, clocks)):
                yield found

    def unknown_to(self, clock: Array) -> Iterator[tuple[int, bool]]:
        """The stamps that `clock` does not know of, and whether each is a write's."""
        reads = ((r.stamps[r.low : r.high], False) for r in self._readers.values())
        for stamps, is_write in ((self._writes, True), *reads):
            unknown = stamps[clock.take(stamps & ACTOR) < stamps]
            yield from ((stamp, is_write) for stamp in np.unique(unknown).tolist())

    def read(self, access: Access, group: Hashable) -> None:
        if group not in self._readers:
            self._readers[group] = _Readers(len(self._writes))
        readers = self._readers[group]
        readers.stamps.reshape(-1, access.width)[access.rows] = _stamps_by_row(access)
        readers.low, readers.high = min(readers.low, access.low), max(readers.high, access.high)

    def write(self, access: Access) -> Array | None:
        """Returns the rows, if any, that another warp of the same access writes too."""
        cells, stamps = self._writes.reshape(-1, access.width), _stamps_by_row(access)
        cells[access.rows] = stamps
        if access.owners is None:
            return None
        lost = cells[access.rows, :1] != stamps
        return access.rows[lost[:, 0]] if lost.any() else None


def _stamps_by_row(access: Access) -> Array:
    return access.stamps[0] if access.owners is None else access.stamps[access.owners, None]


def _unordered(shadow: Array, access: Access, clocks: Array) -> tuple[Array, Array] | None:
    stamps = shadow.reshape(-1, access.width).take(access.rows, axis=0)
    latest = int(stamps.max())
    if latest == 0:
        return None
    if latest == stamps.min() and clocks[:, latest & ACTOR].min() >= latest:
        return None
    actors = stamps & ACTOR
    if access.owners is not None:
        actors += access.owners[:, None] * clocks.shape[1]
    unordered = clocks.take(actors) < stamps
    if access.stamps[0] & ATOMIC:
        unordered &= stamps & ATOMIC == 0
    return (unordered, stamps) if unordered.any() else None
