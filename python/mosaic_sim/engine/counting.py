"""Counts the work that a run does, for each instruction."""

import collections
import copy
import dataclasses
import functools
import itertools

from mosaic_sim.engine.bank_conflicts import ConflictCounter, conflict_counter
from mosaic_sim.engine.execution import Executed, Issued, Reached
from mosaic_sim.machine.memory import Accessed
from mosaic_sim.machine.state import ClusterStarted, Device, Multiplied
from mosaic_sim.ptx.errors import Site


@dataclasses.dataclass(slots=True)
class Work:
    """What one instruction has done, with the asynchronous operations that it started."""

    opcode: str
    site: Site
    # Once for each warp.
    issued: int = 0
    # Only where a thread of the warp passed the guard.
    executed: int = 0
    bank_conflicts: int = 0
    gmem_bytes_read: int = 0
    gmem_bytes_written: int = 0
    mma_flops: int = 0

    def add(self, other: "Work") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_COUNTS = [field.name for field in dataclasses.fields(Work) if field.type is int]


@dataclasses.dataclass(frozen=True)
class InstructionCounts:
    """Plain data, so that another process can count a part of the grid."""

    by_pc: dict[int, Work] = dataclasses.field(default_factory=dict)

    @property
    def issued(self) -> collections.Counter[str]:
        """By opcode with its modifiers."""
        return self._by_opcode("issued")

    @property
    def executed(self) -> collections.Counter[str]:
        return self._by_opcode("executed")

    def listen(self, device: Device) -> None:
        _Tally(self.by_pc, device)

    def add(self, other: "InstructionCounts") -> None:
        """`other` has counted the same kernel."""
        for pc, work in other.by_pc.items():
            self.by_pc.setdefault(pc, Work(work.opcode, work.site)).add(work)

    def take(self) -> "InstructionCounts":
        """What has been counted since the last call."""
        taken = InstructionCounts({pc: copy.copy(work) for pc, work in self.by_pc.items()})
        for work, name in itertools.product(self.by_pc.values(), _COUNTS):
            setattr(work, name, 0)
        return taken

    def _by_opcode(self, count: str) -> collections.Counter[str]:
        totals = collections.Counter[str]()
        for work in self.by_pc.values():
            totals[work.opcode] += getattr(work, count)
        return +totals


class _Tally:
    """Adds one run to the counts."""

    def __init__(self, by_pc: dict[int, Work], device: Device) -> None:
        self._by_pc, self._device = by_pc, device
        self._conflict_counters: dict[int, ConflictCounter | None] = {}
        device.events.listen(Reached, self._reached)
        device.events.listen(Multiplied, self._multiplied)
        device.events.listen(ClusterStarted, self._cluster_started)
        for memory in (*device.memory.buffers, device.variables):
            memory.events.listen(Accessed, self._gmem_accessed)

    def _reached(self, reached: Reached) -> None:
        instruction, pc = reached.instruction, self._device.actor.pc
        work = self._by_pc.setdefault(pc, Work(instruction.opcode, instruction.site))
        self._conflict_counters[pc] = conflict_counter(instruction)
        reached.events.listen(Issued, functools.partial(_count_issue, work))
        reached.events.listen(Executed, functools.partial(_count_execution, work))

    def _cluster_started(self, started: ClusterStarted) -> None:
        for block in started.cluster.blocks:
            block.shared.events.listen(Accessed, self._smem_accessed)

    def _smem_accessed(self, access: Accessed) -> None:
        pc = self._device.actor.pc
        if count := self._conflict_counters[pc]:
            self._by_pc[pc].bank_conflicts += count(access, self._device)

    def _gmem_accessed(self, access: Accessed) -> None:
        work = self._by_pc[self._device.actor.pc]
        if access.is_write:
            work.gmem_bytes_written += access.data.size
        else:
            work.gmem_bytes_read += access.data.size

    def _multiplied(self, mma: Multiplied) -> None:
        self._by_pc[self._device.actor.pc].mma_flops += 2 * mma.m * mma.n * mma.k * mma.times


def _count_issue(work: Work, event: Issued) -> None:
    work.issued += len(event.mask.warps)


def _count_execution(work: Work, event: Executed) -> None:
    work.executed += len(event.mask.warps)
