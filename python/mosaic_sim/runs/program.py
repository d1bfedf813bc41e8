"""A kernel, as the simulator's users run it."""

import os

from mosaic_sim.checks.findings import Checks
from mosaic_sim.engine.counting import InstructionCounts
from mosaic_sim.engine.scheduler import Progress
from mosaic_sim.machine.launch import Launch, check
from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.machine.snapshot import snapshot_of
from mosaic_sim.runs import uninitialized
from mosaic_sim.runs.grid import Grid
from mosaic_sim.runs.jobs import Job, Source

DEFAULT_STEP_LIMIT = 10_000_000


class Program:
    """The one kernel in `ptx`."""

    def __init__(self, ptx: str) -> None:
        self._source = Source(ptx)
        self._counts: InstructionCounts | None = None

    @property
    def parameter_sizes(self) -> list[int]:
        return [parameter.size for parameter in self._source.kernel.module.kernel.parameters]

    def count_instructions(self) -> InstructionCounts:
        """New counts, to which every later run adds. Those runs are slower."""
        self._counts = InstructionCounts()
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
        exact_mma: bool = False,
        workers: int | None = None,
    ) -> int:
        """Runs the grid on `memory`, and returns the steps taken. Raises `SimulationError`.

        A step is one instruction, for the threads of a warpgroup that execute it together.
        `step_limit` holds for each cluster. Without `lockstep`, one warp runs at a time, which
        is slower and shows a missing barrier between the warps of a warpgroup. `checks` get
        their findings even if the run then faults. With `exact_mma`, MMAs round as the tensor
        cores of the PTX's target do, which is slower. A long run takes up to `workers` processes,
        by default one for each core.
        """
        if workers is not None and workers < 1:
            raise ValueError(f"workers is a positive integer or None, not {workers!r}")
        check(self._source.kernel.module, launch)
        job = Job(launch, step_limit, lockstep, exact_mma, checks, self._counts is not None)
        with snapshot_of(memory) as snapshot:
            workers = workers or len(os.sched_getaffinity(0))
            grid = Grid(self._source, launch, snapshot, workers, progress)
            outcome = grid.run(job, memory, prints=True)
            if self._counts is not None:
                self._counts.add(outcome.counts)
            if checks:
                uninitialized.conclude(grid, job, memory, outcome, checks)
        if outcome.fault:
            raise outcome.fault
        return outcome.steps
