"""Sees every access to one memory, and passes it to the checks."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from mosaic_sim.checks.races import Place, RaceDetector
from mosaic_sim.checks.regions import check_regions, describe_position
from mosaic_sim.checks.shadow import Shadow
from mosaic_sim.machine.memory import Memory
from mosaic_sim.machine.state import Block
from mosaic_sim.machine.tensor_memory import COLUMNS, LANES, QUARTER
from mosaic_sim.ptx.types import Array

if TYPE_CHECKING:
    from mosaic_sim.checks.monitor import Monitor

# Copies and MMAs move rows of 16 bytes. From the lowest narrower access on, cells are finer.
_COARSE_BYTES, _FINE_BYTES = 16, 4
# No instruction accesses fewer lanes of tensor memory together.
_LANE_GROUP = 16


class ByteWatcher:
    def __init__(self, monitor: "Monitor", memory: Memory, is_initialized: bool = False) -> None:
        self._monitor, self._memory = monitor, memory
        self._is_written = None if is_initialized else np.zeros(memory.capacity, bool)

    def read(self, rows: Array, data: Array, low: int, high: int) -> None:
        """`data` has the bytes at each of `rows`, which count in their width. It may be changed."""
        if self._is_written is not None and not self._is_written[low:high].all():
            is_written = self._is_written.reshape(-1, data.shape[-1]).take(rows, axis=0)
            if not is_written.all():
                self._monitor.read_unwritten(self._memory.name, data, ~is_written)

    def write(self, rows: Array, data: Array, low: int, high: int) -> None:
        if self._is_written is not None and not self._is_written[low:high].all():
            row = np.dtype((np.void, data.shape[-1]))
            self._is_written.view(row)[rows] = np.ones(row.itemsize, bool).view(row)
        self._monitor.written(self._memory, rows, data.shape[-1])


class SharedWatcher(ByteWatcher):
    def __init__(self, monitor: "Monitor", block: Block, races: RaceDetector) -> None:
        super().__init__(monitor, block.shared)
        self._block, self._races, self._fine_bytes = block, races, _FINE_BYTES
        self._fine_start = capacity = block.shared.capacity
        self.places = self._coarse, self._fine = (
            Place(block, Shadow(capacity // _COARSE_BYTES), True, self._describe_coarse),
            Place(block, Shadow(capacity // _FINE_BYTES), True, self._describe_fine),
        )
        self._dynamic_start = block.dynamic_start

    def read(self, rows: Array, data: Array, low: int, high: int) -> None:
        if self._monitor.device.is_discarding:
            return
        super().read(rows, data, low, high)
        self._access(rows, data, low, high, is_write=False)

    def write(self, rows: Array, data: Array, low: int, high: int) -> None:
        super().write(rows, data, low, high)
        self._access(rows, data, low, high, is_write=True)

    def _access(self, rows: Array, data: Array, low: int, high: int, is_write: bool) -> None:
        size, rows = data.shape[-1], rows.reshape(-1)
        place, cell = self._place_for(size, low, high)

        def is_silent() -> Array:
            return (self._memory.peek(rows, size) == data.reshape(-1, size)).all(axis=1)

        bounds = low // cell, high // cell
        self._races.access(
            place, rows, size // cell, bounds, is_write, is_silent if is_write else None
        )
        start = self._dynamic_start
        check_regions(
            checks := self._monitor.checks,
            checks.shared_buffers,
            self._monitor.device,
            (low - start, high - start),
            lambda: rows * size - start,
            f"a {'write' if is_write else 'read'} of byte {{}} of shared memory",
        )

    def _place_for(self, size: int, low: int, high: int) -> tuple[Place, int]:
        """The shadow that has all of an access, and the bytes of its cells."""
        if size >= _COARSE_BYTES and high <= self._fine_start:
            return self._coarse, _COARSE_BYTES
        if size < self._fine_bytes:
            self._fine.shadow.refine(self._fine_bytes // size)
            self._fine_bytes = size
        if low < self._fine_start:
            start, end = low // _COARSE_BYTES, self._fine_start // _COARSE_BYTES
            factor = _COARSE_BYTES // self._fine_bytes
            self._fine.shadow.take_over(self._coarse.shadow, start, end, factor)
            self._fine_start = start * _COARSE_BYTES
        return self._fine, self._fine_bytes

    def _describe_coarse(self, cell: int) -> str:
        return self._describe(cell * _COARSE_BYTES)

    def _describe_fine(self, cell: int) -> str:
        return self._describe(cell * self._fine_bytes)

    def _describe(self, address: int) -> str:
        offset = address - self._dynamic_start
        regions, block = self._monitor.checks.shared_buffers, self._block
        return f"byte {describe_position(regions, block.device, offset, 'SMEM')} in {block.name}"


class TensorWatcher:
    def __init__(self, monitor: "Monitor", block: Block, races: RaceDetector | None) -> None:
        self._monitor, self._block, self._races = monitor, block, races
        self._name = f"the tensor memory of {block.name}"
        self._is_written = np.zeros((LANES, COLUMNS), bool)
        self.place = Place(block, Shadow(LANES // _LANE_GROUP * COLUMNS), False, self._describe)

    def allocate(self, columns: slice) -> None:
        self._is_written[:, columns] = False
        self.place.shadow.forget(_cells(np.arange(LANES), columns), 1)

    def deallocate(self, columns: slice) -> None:
        if self._races:
            rows = _cells(np.arange(LANES), columns)
            self._races.access(self.place, rows, 1, (rows[0], rows[-1] + 1), is_write=True)

    def access_cells(self, cells: Array, values: Array, is_write: bool) -> None:
        """`cells` are `lane * COLUMNS + column`. Each warp has its own quarter of the lanes."""
        if is_write:
            self._is_written.put(cells, True)
        elif not (is_written := self._is_written.take(cells)).all():
            self._monitor.read_unwritten(self._name, values, ~is_written)
        if self._races:
            rows, columns = _rows_of(cells.astype(np.int32).tobytes())
            self._access(rows, columns, is_write, rows // (QUARTER // _LANE_GROUP * COLUMNS))

    def access_columns(
        self,
        lanes: Array | slice,
        columns: slice,
        values: Array,
        is_write: bool,
        is_update: bool = False,
    ) -> None:
        """`is_update` if a read is followed by a write, which races with all that it would."""
        if not self._is_written[:, columns].all():
            if is_write:
                self._is_written[lanes, columns] = True
            elif not (is_written := self._is_written[lanes, columns]).all():
                self._monitor.read_unwritten(self._name, values, ~is_written)
        if self._races and not is_update:
            rows = _cells(np.arange(LANES)[lanes], columns)
            self._access(rows, (columns.start, columns.stop), is_write)

    def _access(
        self, rows: Array, columns: tuple[int, int], is_write: bool, quarters: Array | None = None
    ) -> None:
        if not (self._races and len(rows)):
            return
        self._races.access(self.place, rows, 1, (rows[0], rows[-1] + 1), is_write, None, quarters)
        check_regions(
            checks := self._monitor.checks,
            checks.tensor_buffers,
            self._monitor.device,
            columns,
            lambda: rows % COLUMNS,
            f"a {'write' if is_write else 'read'} of column {{}} of tensor memory",
        )

    def _describe(self, cell: int) -> str:
        regions, column = self._monitor.checks.tensor_buffers, cell % COLUMNS
        position = describe_position(regions, self._block.device, column, "TMEM")
        return f"column {position} in {self._block.name}"


@functools.lru_cache(maxsize=256)
def _rows_of(cells: bytes) -> tuple[Array, tuple[int, int]]:
    """The cells of the shadow that hold these int32 cells, and the range of their columns."""
    lanes, columns = np.divmod(np.frombuffer(cells, np.int32), COLUMNS)
    rows = np.flatnonzero(np.bincount(lanes // _LANE_GROUP * COLUMNS + columns))
    return rows, (int(columns.min()), int(columns.max()) + 1)


def _cells(lanes: Array, columns: slice) -> Array:
    groups = np.flatnonzero(np.bincount(lanes // _LANE_GROUP))
    return (groups[:, None] * COLUMNS + np.arange(columns.start, columns.stop)).reshape(-1)
