"""Holds each access to a block's memories against the earlier ones, and against its buffers."""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.flags import Flags, Handovers
from mosaic_sim.checks.opcodes import is_atomic
from mosaic_sim.checks.races import Place, RaceDetector
from mosaic_sim.checks.regions import Buffers
from mosaic_sim.checks.shadow import Shadow
from mosaic_sim.machine import tensor_memory
from mosaic_sim.machine.memory import Accessed
from mosaic_sim.machine.state import Block, TensorMemoryUsed
from mosaic_sim.machine.tensor_memory import ALL_LANES, COLUMNS, LANES, QUARTER, Lanes
from mosaic_sim.ptx.types import Array

# Copies and MMAs move rows of 16 bytes. From the lowest narrower access on, cells are finer.
_COARSE_BYTES, _FINE_BYTES = 16, 4
# No instruction accesses fewer lanes of tensor memory together.
_LANE_GROUP = 16
_BYTE = "a read of byte {} of shared memory", "a write of byte {} of shared memory"
_COLUMN = "a read of column {} of tensor memory", "a write of column {} of tensor memory"


class SharedAccesses:
    def __init__(
        self, block: Block, races: RaceDetector, handovers: Handovers, flow: Dataflow
    ) -> None:
        self._block, self._races, self._handovers, self._flow = block, races, handovers, flow
        self._flags: Flags = {}
        self._buffers = Buffers(races.checks.shared_buffers, races.checks, block.device)
        self._fine_start, self._fine_bytes = block.shared.capacity, _FINE_BYTES
        self.places = self._coarse, self._fine = (
            self._place(lambda: _COARSE_BYTES),
            self._place(lambda: self._fine_bytes),
        )
        block.shared.events.listen(Accessed, self._accessed)

    def _place(self, cell_bytes: Callable[[], int]) -> Place:
        block = self._block

        def describe(cell: int) -> str:
            offset = cell * cell_bytes() - block.dynamic_start
            return f"byte {self._buffers.describe(offset, 'SMEM')} in {block.name}"

        return Place(block, Shadow(block.shared.capacity // cell_bytes()), True, describe)

    def _accessed(self, access: Accessed) -> None:
        block, (rows, data, low, high, is_write) = self._block, access
        if not is_write and block.device.actor.pc in self._flow.dead_loads:
            return
        size, rows = data.shape[-1], rows.reshape(-1)
        place, cell = self._place_for(size, low, high)

        def is_silent() -> Array:
            return (block.shared.peek(rows, size) == data.reshape(-1, size)).all(axis=1)

        bounds = low // cell, high // cell
        self._races.access(place, rows, size // cell, bounds, is_write, is_silent)
        if is_atomic(block.device.instruction.opcode):
            self._handovers.access(block.shared, self._flags, access)
        start, is_load = block.dynamic_start, not (is_write or block.device.factor)
        self._buffers.check(
            low - start, high - start, lambda: rows * size - start, _BYTE[is_write], is_load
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


class TensorAccesses:
    def __init__(self, races: RaceDetector, used: TensorMemoryUsed) -> None:
        self._block, self._races = used.block, races
        self._buffers = Buffers(races.checks.tensor_buffers, races.checks, used.block.device)
        events, shadow = used.memory.events, Shadow(LANES // _LANE_GROUP * COLUMNS)
        self._place = Place(used.block, shadow, False, self._describe)
        events.listen(tensor_memory.Allocated, lambda e: shadow.forget(_cells(e.columns), 1))
        events.listen(tensor_memory.Freed, lambda e: self._race(_cells(e.columns), is_write=True))
        events.listen(tensor_memory.CellsAccessed, self._cells_accessed)
        events.listen(tensor_memory.ColumnsAccessed, self._columns_accessed)

    def _cells_accessed(self, access: tensor_memory.CellsAccessed) -> None:
        rows, columns = _rows_of(access.cells.astype(np.int32).tobytes())
        self._race(rows, access.is_write, rows // (QUARTER // _LANE_GROUP * COLUMNS))
        self._check_buffers(rows, *columns, access.is_write)

    def _columns_accessed(self, access: tensor_memory.ColumnsAccessed) -> None:
        lanes, columns, _, is_write, is_update = access
        # The write of an update races with all that its read would.
        if not is_update and len(rows := _cells(columns, lanes)):
            self._race(rows, is_write)
            self._check_buffers(rows, columns.start, columns.stop, is_write)

    def _race(self, rows: Array, is_write: bool, quarters: Array | None = None) -> None:
        self._races.access(self._place, rows, 1, (rows[0], rows[-1] + 1), is_write, None, quarters)

    def _check_buffers(self, rows: Array, low: int, high: int, is_write: bool) -> None:
        self._buffers.check(low, high, lambda: rows % COLUMNS, _COLUMN[is_write])

    def _describe(self, cell: int) -> str:
        return f"column {self._buffers.describe(cell % COLUMNS, 'TMEM')} in {self._block.name}"


@functools.lru_cache(maxsize=256)
def _rows_of(cells: bytes) -> tuple[Array, tuple[int, int]]:
    """The cells of the shadow that hold these int32 cells, and the range of their columns."""
    lanes, columns = np.divmod(np.frombuffer(cells, np.int32), COLUMNS)
    rows = np.flatnonzero(np.bincount(lanes // _LANE_GROUP * COLUMNS + columns))
    return rows, (int(columns.min()), int(columns.max()) + 1)


def _cells(columns: slice, lanes: Lanes = ALL_LANES) -> Array:
    return _cells_of(columns.start, columns.stop, np.arange(LANES)[lanes].tobytes())


@functools.lru_cache(maxsize=256)
def _cells_of(first: int, end: int, lanes: bytes) -> Array:
    groups = np.unique(np.frombuffer(lanes, int) // _LANE_GROUP)
    return (groups[:, None] * COLUMNS + np.arange(first, end)).reshape(-1)
