"""Attaches the checks to one run of a kernel."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.exits import check_exit, check_own_copies
from mosaic_sim.checks.findings import Checks
from mosaic_sim.checks.observers import stream_of
from mosaic_sim.checks.order import Order, Viewpoint
from mosaic_sim.checks.phases import PhaseHistory
from mosaic_sim.checks.races import RaceDetector
from mosaic_sim.checks.watchers import ByteWatcher, SharedWatcher, TensorWatcher
from mosaic_sim.machine.memory import Memory
from mosaic_sim.machine.state import Block, Cluster, Device, Threads
from mosaic_sim.ptx.errors import Site
from mosaic_sim.ptx.types import Array

# Bytes for each word in turn. In every type they are large, large and negative, and zero, so that
# some of them compare otherwise than the usual poison, which is NaN or -1.
_OTHER_POISON = np.array([0x77, 0xF7, 0], np.uint8).repeat(4)


class Experiment(NamedTuple):
    """A further run, which only finds out whether unwritten memory matters."""

    # These instructions read other values from it.
    pcs: Container[int]
    # A memory's name and an offset, whose last writer is wanted.
    target: tuple[str, int] | None = None


class Monitor:
    def __init__(self, checks: Checks, experiment: Experiment | None = None) -> None:
        self.checks, self._experiment = checks, experiment
        # By pc: the memory in which it first read what nothing had written.
        self.unwritten_reads: dict[int, str] = {}
        self.last_writer: Site | None = None

    @property
    def is_quiet(self) -> bool:
        return self._experiment is not None

    def start(self, device: Device) -> None:
        self.device = device
        opcodes = (instruction.opcode for instruction in device.module.instructions)
        self._barriers = sum(opcode.startswith("mbarrier.init") for opcode in opcodes)
        for memory in device.memory.buffers:
            if self._experiment or not memory.is_initialized:
                memory.watcher = ByteWatcher(self, memory, memory.is_initialized)

    def watch(self, cluster: Cluster) -> None:
        if not self._experiment:
            cluster.order = Order(cluster, self._barriers)
            cluster.races = RaceDetector(cluster.order, self.checks)
        for block in cluster.blocks:
            races = cluster.races
            block.shared.watcher = (
                SharedWatcher(self, block, races) if races else ByteWatcher(self, block.shared)
            )

    def finish(self, cluster: Cluster) -> None:
        for block in cluster.blocks:
            if cluster.order and isinstance(block.shared.watcher, SharedWatcher):
                for place in block.shared.watcher.places:
                    check_own_copies(cluster.order, self.checks, place)
                    if len(cluster.blocks) > 1:
                        check_exit(cluster.order, self.checks, place)

    def tensor_watcher(self, block: Block) -> TensorWatcher:
        return TensorWatcher(self, block, block.cluster.races)

    def phase_history(self, block: Block, offset: int, name: str) -> PhaseHistory | None:
        order, races = block.cluster.order, block.cluster.races
        if order and races:
            return PhaseHistory(order, self.checks, block, offset, name, races.stamp_completed)
        return None

    def issue(self, t: Threads) -> Viewpoint | None:
        order, opcode = t.block.cluster.order, self.device.module.instructions[t.pc].opcode
        return order.issue(t, stream_of(opcode)) if order else None

    def read_unwritten(self, memory: str, data: Array, is_unwritten: Array) -> None:
        pc = self.device.actor.pc
        self.unwritten_reads.setdefault(pc, memory)
        if self._experiment and pc in self._experiment.pcs:
            size = np.count_nonzero(is_unwritten) * data.itemsize
            repeats = -(-size // len(_OTHER_POISON))
            data[is_unwritten] = np.tile(_OTHER_POISON, repeats)[:size].view(data.dtype)

    def written(self, memory: Memory, rows: Array, size: int) -> None:
        if self._experiment and self._experiment.target:
            name, offset = self._experiment.target
            if memory.name == name and (rows == offset // size).any():
                self.last_writer = self.device.actor_site
