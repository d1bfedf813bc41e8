"""Sees every access to one memory, and passes it to the checks."""

from typing import TYPE_CHECKING

import numpy as np

from mosaic_sim.checks.races import Place, RaceDetector
from mosaic_sim.checks.regions import check_regions, describe_position
from mosaic_sim.checks.shadow import Shadow
from mosaic_sim.machine import Block
from mosaic_sim.memory import Memory
from mosaic_sim.ops.tcgen05.tensor_memory import COLUMNS, LANES, QUARTER
from mosaic_sim.types import Array

if TYPE_CHECKING:
    from mosaic_sim.checks.monitor import Monitor

# Cells are split once a kernel accesses less than this many bytes.
_CELL_BYTES = 4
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
        if self._is_written is not None:
            self._is_written.reshape(-1, data.shape[-1])[rows] = True
        self._monitor.written(self._memory, rows, data.shape[-1])


class SharedWatcher(ByteWatcher):
    def __init__(self, monitor: "Monitor", block: Block, races: RaceDetector) -> None:
        super().__init__(monitor, block.shared)
        self._races, self._cell = races, _CELL_BYTES
        self.place = Place(
            block, Shadow(block.shared.capacity // _CELL_BYTES), True, self._describe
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
        if size < self._cell:
            self.place.shadow.refine(self._cell // size)
            self._cell = size

        def is_silent() -> Array:
            return (self._memory.peek(rows, size) == data.reshape(-1, size)).all(axis=1)

        bounds = low // self._cell, high // self._cell
        self._races.access(
            self.place, rows, size // self._cell, bounds, is_write, is_silent if is_write else None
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

    def _describe(self, cell: int) -> str:
        offset = cell * self._cell - self._dynamic_start
        regions, block = self._monitor.checks.shared_buffers, self.place.block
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
            touched = np.zeros(LANES // _LANE_GROUP * COLUMNS, bool)
            touched[cells // (_LANE_GROUP * COLUMNS) * COLUMNS + cells % COLUMNS] = True
            rows = np.flatnonzero(touched)
            self._access(rows, is_write, rows // (QUARTER // _LANE_GROUP * COLUMNS))

    def access_columns(
        self, lanes: Array | slice, columns: slice, values: Array, is_write: bool
    ) -> None:
        if is_write:
            self._is_written[lanes, columns] = True
        elif not (is_written := self._is_written[lanes, columns]).all():
            self._monitor.read_unwritten(self._name, values, ~is_written)
        if self._races:
            self._access(_cells(np.arange(LANES)[lanes], columns), is_write)

    def _access(self, rows: Array, is_write: bool, quarters: Array | None = None) -> None:
        if not (self._races and len(rows)):
            return
        self._races.access(self.place, rows, 1, (rows[0], rows[-1] + 1), is_write, None, quarters)
        columns = rows % COLUMNS
        check_regions(
            checks := self._monitor.checks,
            checks.tensor_buffers,
            self._monitor.device,
            (int(columns.min()), int(columns.max()) + 1),
            lambda: columns,
            f"a {'write' if is_write else 'read'} of column {{}} of tensor memory",
        )

    def _describe(self, cell: int) -> str:
        regions, column = self._monitor.checks.tensor_buffers, cell % COLUMNS
        position = describe_position(regions, self._block.device, column, "TMEM")
        return f"column {position} in {self._block.name}"


def _cells(lanes: Array, columns: slice) -> Array:
    groups = np.flatnonzero(np.bincount(lanes // _LANE_GROUP))
    return (groups[:, None] * COLUMNS + np.arange(columns.start, columns.stop)).reshape(-1)
