"""A kernel that is ready to run."""

import numpy as np

from mosaic_sim import ops  # noqa: F401  Registers the instructions.
from mosaic_sim.checks import uninitialized
from mosaic_sim.checks.dead_loads import DeadLoads
from mosaic_sim.checks.findings import Checks, OutsideBuffer, Race
from mosaic_sim.checks.monitor import Monitor
from mosaic_sim.checks.observers import observed
from mosaic_sim.checks.registers import RegisterRules
from mosaic_sim.engine.counting import InstructionCounts, counted
from mosaic_sim.engine.scheduler import Progress, Scheduler
from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.machine.state import Device, Launch, Outcome, Threads
from mosaic_sim.ops.decoding import Step, decode
from mosaic_sim.ptx.errors import Unsupported
from mosaic_sim.ptx.parser import parse
from mosaic_sim.ptx.syntax import Instruction

DEFAULT_STEP_LIMIT = 10_000_000


class Program:
    """The one kernel in `ptx`. Each instruction is decoded when a thread first reaches it."""

    def __init__(self, ptx: str) -> None:
        self._module = parse(ptx)
        self._steps: list[Step] = [self._decode_and_run] * len(self._module.instructions)
        self._register_rules = RegisterRules(self._module)
        self._dead_loads = DeadLoads(self._module)
        self._counts: InstructionCounts | None = None

    @property
    def parameter_sizes(self) -> list[int]:
        return [parameter.size for parameter in self._module.kernel.parameters]

    def count_instructions(self) -> InstructionCounts:
        """New counts, to which every later run adds. Those runs are slower."""
        self._counts = InstructionCounts()
        self._steps = [self._decode_and_run] * len(self._steps)
        return self._counts

    def run(
        self,
        launch: Launch,
        memory: GlobalMemory,
        *,
        step_limit: int | None = DEFAULT_STEP_LIMIT,
        lockstep: bool = True,
        progress: Progress | None = None,
        checks: Checks | None = None,
    ) -> int:
        """Runs the grid on `memory`, and returns the steps taken. Raises `SimulationError`.

        A step is one instruction, for the threads of a warpgroup that execute it together.
        `step_limit` holds for each cluster. Without `lockstep`, one warp runs at a time, which
        is slower and shows a missing barrier between the warps of a warpgroup. `checks` get
        their findings even if the run then faults.
        """

        def run(memory: GlobalMemory, monitor: Monitor | None) -> int:
            device = Device(self._module, launch, memory, monitor)
            if monitor:
                monitor.start(device)
            try:
                # Threads that do not execute an instruction still compute it, on what they hold.
                with np.errstate(all="ignore"):
                    Scheduler(device, self._steps, step_limit, lockstep, progress).run()
            finally:
                for buffer in memory.buffers:
                    buffer.watcher = None
            return device.steps

        if checks is None:
            return run(memory, None)
        initial, monitor, found = memory.copy(), Monitor(checks), len(checks.findings)
        ending = uninitialized.attempt(run, memory, monitor)
        # A read that comes too early is a race, and has been reported as one.
        is_explained = any(
            isinstance(finding, Race | OutsideBuffer) for finding in checks.findings[found:]
        )
        if (
            monitor.unwritten_reads
            and not is_explained
            and not isinstance(ending.fault, Unsupported)
        ):
            reads = monitor.unwritten_reads
            uninitialized.investigate(run, initial, ending, reads, self._module, checks)
        if ending.fault:
            raise ending.fault
        return monitor.device.steps

    def _decode_and_run(self, t: Threads) -> Outcome:
        instruction = self._module.instructions[t.pc]
        step = decode(instruction, self._module, self._observed)
        if self._counts is not None:
            step = counted(step, instruction, self._counts)
        self._steps[t.pc] = step
        return step(t)

    def _observed(self, instruction: Instruction, step: Step) -> Step:
        step = self._dead_loads.unwatched(instruction, step)
        return self._register_rules.watched(instruction, observed(instruction, step))
