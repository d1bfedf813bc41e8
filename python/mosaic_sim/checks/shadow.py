"""The last accesses to each cell of a memory, and the search for one that is not ordered."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.order import ACTOR, ATOMIC
from mosaic_sim.ptx.types import Array

# Which cells of an access have a stamp that some clocks do not know of, and all its cells' stamps.
Found = tuple[Array, Array]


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
    # Whether the hardware keeps this access behind that of a stamp which the clocks lack.
    follows: Callable[[int], bool] | None = None


class _Layer:
    """A stamp for each cell. Outside `low` and `high`, all are zero."""

    def __init__(self, cells: int) -> None:
        self.stamps = np.zeros(cells, np.int64)
        self.low, self.high = cells, 0

    def overlaps(self, low: int, high: int) -> bool:
        return self.low < high and low < self.high


# The layer of the writes. Each other is that of a group of readers.
_WRITES = object()


class Shadow:
    """Of the reads by one group of actors, such as a warpgroup, a cell keeps only the last."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self._layers: dict[Hashable, _Layer] = {}

    def refine(self, factor: int) -> None:
        """Splits every cell."""
        self._cells *= factor
        for layer in self._layers.values():
            layer.stamps = layer.stamps.repeat(factor)
            layer.low, layer.high = layer.low * factor, layer.high * factor

    def take_over(self, coarse: "Shadow", start: int, end: int, factor: int) -> None:
        """Moves cells of `coarse` here, where each is `factor` cells."""
        low, high = start * factor, end * factor
        for key, theirs in coarse._layers.items():
            if theirs.overlaps(start, end):
                self._stamps_of(key, low, high)[low:high] = theirs.stamps[start:end].repeat(factor)
                theirs.stamps[start:end] = 0

    def forget(self, rows: Array, width: int) -> None:
        for layer in self._layers.values():
            layer.stamps.reshape(-1, width)[rows] = 0

    def unordered_writes(self, access: Access, clocks: Array) -> Found | None:
        writes = self._layers.get(_WRITES)
        return _unordered(writes.stamps, access, clocks) if writes else None

    def unordered_reads(self, access: Access, clocks: Array) -> Iterator[Found]:
        for key, layer in self._layers.items():
            is_near = key is not _WRITES and layer.overlaps(access.low, access.high)
            if is_near and (found := _unordered(layer.stamps, access, clocks)):
                yield found

    def unknown_to(self, clock: Array) -> Iterator[tuple[int, bool]]:
        """The stamps that `clock` does not know of, and whether each is a write's."""
        for key, layer in self._layers.items():
            yield from ((stamp, key is _WRITES) for stamp in _unknown(layer, clock))

    def unknown_reads(self, clock: Array, groups: Iterable[Hashable]) -> Iterator[int]:
        for layer in filter(None, map(self._layers.get, groups)):
            yield from _unknown(layer, clock)

    def read(self, access: Access, group: Hashable) -> None:
        _stamp(self._stamps_of(group, access.low, access.high), access)

    def write(self, access: Access) -> Array | None:
        """Returns the rows, if any, that another warp of the same access writes too."""
        writes = self._stamps_of(_WRITES, access.low, access.high)
        stamps = _stamp(writes, access)
        if access.owners is None:
            return None
        lost = writes[:: access.width][access.rows] != stamps
        return access.rows[lost] if np.count_nonzero(lost) else None

    def _stamps_of(self, key: Hashable, low: int, high: int) -> Array:
        """A layer's stamps, of which those from `low` to `high` are about to be set."""
        if key not in self._layers:
            self._layers[key] = _Layer(self._cells)
        layer = self._layers[key]
        layer.low, layer.high = min(layer.low, low), max(layer.high, high)
        return layer.stamps


def _unknown(layer: _Layer, clock: Array) -> list[int]:
    stamps = layer.stamps[layer.low : layer.high]
    return np.unique(stamps[clock.take(stamps & ACTOR) < stamps]).tolist()


def _stamp(shadow: Array, access: Access) -> Array:
    """Returns the stamp of each row, or of all."""
    stamps = access.stamps[0] if access.owners is None else access.stamps[access.owners]
    if access.width == 1:
        shadow[access.rows] = stamps
    else:
        shadow.reshape(-1, access.width)[access.rows] = stamps[..., None]
    return stamps


def _unordered(shadow: Array, access: Access, clocks: Array) -> Found | None:
    stamps = shadow.reshape(-1, access.width).take(access.rows, axis=0)
    # Mostly one operation has touched all the cells, or none has.
    first = stamps.item(0)
    is_known = min(clocks[:, first & ACTOR].tolist()) >= first
    is_known = is_known or (access.follows is not None and access.follows(first))
    if is_known and stamps.tobytes() == stamps[0, 0].tobytes() * stamps.size:
        return None
    actors = stamps & ACTOR
    if access.owners is not None:
        actors += (access.owners * clocks.shape[1])[:, None]
    unordered = clocks.take(actors) < stamps
    if access.stamps[0] & ATOMIC:
        unordered &= stamps & ATOMIC == 0
    if access.follows:
        for stamp in filter(access.follows, np.unique(stamps[unordered]).tolist()):
            unordered &= stamps != stamp
    return (unordered, stamps) if np.count_nonzero(unordered) else None
