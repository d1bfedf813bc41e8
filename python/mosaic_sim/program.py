"""A kernel that is ready to run."""

import numpy as np

from mosaic_sim import ops  # noqa: F401  Registers the instructions.
from mosaic_sim.counting import InstructionCounts, counted
from mosaic_sim.decoding import Step, decode
from mosaic_sim.machine import Device, Launch, Outcome, Threads
from mosaic_sim.memory import GlobalMemory
from mosaic_sim.parser import parse
from mosaic_sim.scheduler import Progress, Scheduler

DEFAULT_STEP_LIMIT = 10_000_000


class Program:
    """The one kernel in `ptx`. Each instruction is decoded when a thread first reaches it."""

    def __init__(self, ptx: str) -> None:
        self._module = parse(ptx)
        self._steps: list[Step] = [self._decode_and_run] * len(self._module.instructions)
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
    ) -> int:
        """Runs the grid on `memory`, and returns the steps taken. Raises `SimulationError`.

        A step is one instruction, for the threads of a warpgroup that execute it together.
        `step_limit` holds for each cluster. Without `lockstep`, one warp runs at a time, which
        is slower and shows a missing barrier between the warps of a warpgroup.
        """
        device = Device(self._module, launch, memory)
        # Threads that do not execute an instruction still compute it, on whatever they hold.
        with np.errstate(all="ignore"):
            Scheduler(device, self._steps, step_limit, lockstep, progress).run()
        return device.steps

    def _decode_and_run(self, t: Threads) -> Outcome:
        instruction = self._module.instructions[t.pc]
        step = decode(instruction, self._module)
        if self._counts is not None:
            step = counted(step, instruction, self._counts)
        self._steps[t.pc] = step
        return step(t)
