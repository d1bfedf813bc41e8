"""Finds the reads of memory that nothing has written, and can change what they get."""

from collections.abc import Container

import numpy as np

from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.machine import tensor_memory
from mosaic_sim.machine.memory import Accessed, Memory, opaque
from mosaic_sim.machine.state import ClusterStarted, Device, TensorMemoryUsed
from mosaic_sim.machine.tensor_memory import COLUMNS, LANES
from mosaic_sim.ptx.types import Array

# Bytes for each word in turn. In every type they are large, large and negative, and zero, so that
# some of them compare otherwise than the usual poison, which is NaN or -1.
_OTHER_POISON = np.array([0x77, 0xF7, 0], np.uint8).repeat(4)


class UnwrittenReads:
    """For one run, in which the instructions at the pcs `altered` read other values there."""

    def __init__(self, flow: Dataflow, altered: Container[int] = ()) -> None:
        self.flow, self._altered = flow, altered
        # By pc: the memory in which it first read what nothing had written.
        self.found: dict[int, str] = {}
        # By the index of an output: which bytes are written, and the last pc to add to them.
        self.written: dict[int, Array] = {}
        self.last_stores: dict[int, int] = {}

    def listen(self, device: Device) -> None:
        self._device = device
        device.events.listen(ClusterStarted, self._follow_cluster)
        for index, memory in enumerate(device.memory.buffers):
            if not memory.is_initialized:
                self.written[index] = self._follow_bytes(memory, index)

    def _follow_cluster(self, started: ClusterStarted) -> None:
        for block in started.cluster.blocks:
            self._follow_bytes(block.shared)
        started.cluster.events.listen(TensorMemoryUsed, self._follow_tensor_memory)

    def _follow_bytes(self, memory: Memory, output: int | None = None) -> Array:
        name, written = memory.name, np.zeros(memory.capacity, bool)

        def accessed(access: Accessed) -> None:
            rows, data, _, _, is_write = access
            flags = written.reshape(-1, data.shape[-1]).take(rows, axis=0)
            if b"\0" not in flags.tobytes():
                return
            if is_write:
                row = opaque(data.shape[-1])
                written.view(row)[rows] = np.ones(row.itemsize, bool).view(row)
                if output is not None:
                    self.last_stores[output] = self._device.actor.pc
            elif self._device.actor.pc not in self.flow.dead_loads:
                self._read(name, data, flags)

        memory.events.listen(Accessed, accessed)
        return written

    def _follow_tensor_memory(self, used: TensorMemoryUsed) -> None:
        name, written = f"the tensor memory of {used.block.name}", np.zeros((LANES, COLUMNS), bool)

        def cells_accessed(access: tensor_memory.CellsAccessed) -> None:
            if access.is_write:
                written.put(access.cells, True)
            else:
                self._read(name, access.values, written.take(access.cells))

        def columns_accessed(access: tensor_memory.ColumnsAccessed) -> None:
            if written[:, access.columns].all():
                return
            if access.is_write:
                written[access.lanes, access.columns] = True
            else:
                self._read(name, access.values, written[access.lanes, access.columns])

        events = used.memory.events
        events.listen(tensor_memory.Allocated, lambda new: written[:, new.columns].fill(False))
        events.listen(tensor_memory.CellsAccessed, cells_accessed)
        events.listen(tensor_memory.ColumnsAccessed, columns_accessed)

    def _read(self, memory: str, data: Array, is_written: Array) -> None:
        if is_written.all():
            return
        self.found.setdefault(pc := self._device.actor.pc, memory)
        if pc in self._altered:
            size = np.count_nonzero(~is_written) * data.itemsize
            repeats = -(-size // len(_OTHER_POISON))
            data[~is_written] = np.tile(_OTHER_POISON, repeats)[:size].view(data.dtype)
