"""Carries the writes of one share after another out on the real memory, if they do not meet."""

from collections.abc import Sequence

import numpy as np

from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.ptx.types import Array
from mosaic_sim.runs.footprints import Entangled, Use

_WIDEST_CELL = 16


class _Marks:
    """A flag for each cell of a buffer. Cells are as wide as its narrowest access so far."""

    def __init__(self, capacity: int) -> None:
        self._flags, self._cell_bytes = np.zeros(capacity // _WIDEST_CELL, bool), _WIDEST_CELL
        self._has_any = False

    def meet(self, use: Use) -> bool:
        return self._has_any and bool(self._in_rows_of(use.size)[use.rows].any())

    def add(self, use: Use) -> None:
        self._in_rows_of(use.size)[use.rows] = self._has_any = True

    def cover(self, size: int) -> bool:
        return bool(self._flags[: -(-size // self._cell_bytes)].all())

    def by_byte(self) -> Array:
        return self._flags.repeat(self._cell_bytes)

    def _in_rows_of(self, size: int) -> Array:
        if size < self._cell_bytes:
            self._flags, self._cell_bytes = self._flags.repeat(self._cell_bytes // size), size
        return self._flags.reshape(-1, size // self._cell_bytes)


class Ledger:
    def __init__(self, memory: GlobalMemory) -> None:
        self._buffers = memory.buffers
        self._written = [_Marks(buffer.capacity) for buffer in self._buffers]
        self._read = [_Marks(buffer.capacity) for buffer in self._buffers]
        # By the index of a buffer: a pc.
        self.last_stores: dict[int, int] = {}

    def enter(self, uses: Sequence[Use]) -> None:
        """Raises `Entangled` if they meet those of an earlier share, other than in reads."""
        for use in uses:
            if self._written[use.buffer].meet(use) or (
                use.is_write and self._read[use.buffer].meet(use)
            ):
                raise Entangled
        for use in uses:
            (self._written if use.is_write else self._read)[use.buffer].add(use)
            if use.data is not None:
                self._buffers[use.buffer].poke(use.rows, use.data)
                self.last_stores[use.buffer] = use.pc

    def incomplete_outputs(self) -> dict[int, Array]:
        """By their index: which of their bytes are written."""
        return {
            index: marks.by_byte()
            for index, (buffer, marks) in enumerate(zip(self._buffers, self._written, strict=True))
            if not buffer.is_initialized and not marks.cover(buffer.end)
        }
