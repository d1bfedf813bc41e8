"""What one run of a grid is asked for, and what it gives. Both can go to another process."""

import dataclasses
import functools
from typing import NamedTuple

from mosaic_sim.checks import empty_loads, ordering, registers
from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.findings import Checks
from mosaic_sim.checks.unwritten import UnwrittenReads
from mosaic_sim.engine.counting import InstructionCounts
from mosaic_sim.engine.kernel import Kernel, Listener, Runner
from mosaic_sim.engine.scheduler import Progress, Schedule
from mosaic_sim.machine.launch import Launch
from mosaic_sim.machine.memory import Accessed, GlobalMemory
from mosaic_sim.machine.state import Device
from mosaic_sim.ptx.errors import SimulationError, Site
from mosaic_sim.ptx.parser import parse
from mosaic_sim.ptx.types import Array

# Each takes the `Checks`, the `Dataflow` and the `Device`, before a run.
_CHECKS = (ordering.listen, registers.listen, empty_loads.listen)


class Source:
    """A kernel's PTX, and all that is worked out from it once."""

    def __init__(self, ptx: str) -> None:
        self.ptx, self.kernel = ptx, Kernel(parse(ptx))
        self.flow = Dataflow(self.kernel.module)


class Job(NamedTuple):
    launch: Launch
    step_limit: int | None
    lockstep: bool
    exact_mma: bool
    # Only its settings count. The findings go to the `Outcome`.
    checks: Checks | None = None
    counts: bool = False
    # The pcs of the instructions that read other values where nothing has been written.
    altered: frozenset[int] = frozenset()
    # A buffer's index and an offset, whose `writers` are wanted.
    watched: tuple[int, int] | None = None


@dataclasses.dataclass
class Outcome:
    """Of a grid, or of some of its clusters. Buffers go by their index."""

    steps: int = 0
    fault: SimulationError | None = None
    findings: list[SimulationError] = dataclasses.field(default_factory=list)
    counts: InstructionCounts = dataclasses.field(default_factory=InstructionCounts)
    writers: list[Site] = dataclasses.field(default_factory=list)
    # By pc: the memory in which it first read what nothing had written.
    unwritten_reads: dict[int, str] = dataclasses.field(default_factory=dict)
    # For each output that may have gaps: which bytes are written, and the last pc to add to them.
    written: dict[int, Array] = dataclasses.field(default_factory=dict)
    last_stores: dict[int, int] = dataclasses.field(default_factory=dict)

    def add(self, later: "Outcome") -> None:
        """For clusters that come after these. It leaves out what has been written."""
        self.steps, self.fault = self.steps + later.steps, later.fault
        self.findings += later.findings
        self.counts.add(later.counts)
        self.writers += later.writers
        for pc, memory in later.unwritten_reads.items():
            self.unwritten_reads.setdefault(pc, memory)


class Performer:
    """Does a job, or shares of it, on one memory."""

    def __init__(self, source: Source, job: Job, memory: GlobalMemory, *others: Listener) -> None:
        self._job, self._counts, self._writers = job, InstructionCounts(), list[Site]()
        self._checks = dataclasses.replace(job.checks or Checks(), findings=[])
        self.reads = UnwrittenReads(source.flow, job.altered)
        listeners = list(others)
        if job.checks or job.altered:
            listeners.append(self.reads.listen)
        if job.counts:
            listeners.append(self._counts.listen)
        if job.checks:
            listeners += [functools.partial(c, self._checks, source.flow) for c in _CHECKS]
        if job.watched:
            listeners.append(functools.partial(_note_writers, *job.watched, self._writers))
        self._runner = Runner(source.kernel, job.launch, job.exact_mma, memory, listeners)

    def run(self, progress: Progress | None, share: range | None = None) -> Outcome:
        outcome = Outcome()
        try:
            schedule = Schedule(self._job.step_limit, self._job.lockstep, progress)
            outcome.steps = self._runner.run(schedule, share)
        except SimulationError as error:
            outcome.fault = error
        outcome.counts, outcome.unwritten_reads = self._counts.take(), dict(self.reads.found)
        outcome.findings, outcome.writers = self._checks.findings[:], self._writers[:]
        del self._checks.findings[:], self._writers[:]
        return outcome


def _note_writers(buffer: int, offset: int, sites: list[Site], device: Device) -> None:
    def accessed(access: Accessed) -> None:
        if access.is_write and (access.rows == offset // access.data.shape[-1]).any():
            sites.append(device.instruction.site)

    device.memory.buffers[buffer].events.listen(Accessed, accessed)
