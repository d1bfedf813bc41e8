"""The up to 128 registers that `wgmma` reads and replaces, moved as one array."""

import operator

import numpy as np

from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.operands import items_of, vector_reader
from mosaic_sim.ptx.errors import Unsupported
from mosaic_sim.ptx.syntax import Operand, Register
from mosaic_sim.ptx.types import Array


class _LastResults(dict[int, tuple[list[Array], Array]]):
    """By an accumulator's first slot: the registers last written, and the array that has them."""


class Accumulator:
    def __init__(self, operand: Operand) -> None:
        items = items_of(operand)
        self._slots = [item.slot for item in items if isinstance(item, Register)]
        if len(self._slots) != len(items):
            raise Unsupported("the simulator models only accumulators that are all registers")
        self._select, self._stack = operator.itemgetter(*self._slots), vector_reader(operand, "b32")

    def read(self, t: Threads) -> Array:
        """One row of uint32 for each register."""
        rows, stacked = t.warpgroup.unit(_LastResults).get(self._slots[0], ([], None))
        # Registers never change in place, so the same objects still have the same values.
        if (
            stacked is not None
            and len(rows) == len(self._slots)
            and all(map(operator.is_, rows, self._select(t.registers)))
        ):
            return stacked
        return self._stack(t)

    def write(self, t: Threads, values: Array) -> None:
        """For all 128 threads, from one row for each register."""
        stacked, registers = values.view(np.uint32), t.registers
        rows = list(stacked)
        for slot, row in zip(self._slots, rows, strict=True):
            registers[slot] = row
        t.warpgroup.unit(_LastResults)[self._slots[0]] = rows, stacked
