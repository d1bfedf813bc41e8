"""Runs a whole grid: in shares if its clusters leave one another alone, and otherwise together.

Which it is depends on the kernel and its data alone, and so do the results and the findings.
"""

import contextlib
import math
import sys

from mosaic_sim.engine.kernel import Listener
from mosaic_sim.engine.scheduler import Progress
from mosaic_sim.machine.launch import Launch
from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.machine.snapshot import Snapshot
from mosaic_sim.machine.state import Device, Printed
from mosaic_sim.runs.crew import Crew
from mosaic_sim.runs.footprints import Entangled
from mosaic_sim.runs.jobs import Job, Outcome, Performer, Source
from mosaic_sim.runs.ledger import Ledger
from mosaic_sim.runs.shares import shares_of


class Grid:
    def __init__(
        self,
        source: Source,
        launch: Launch,
        snapshot: Snapshot,
        workers: int,
        progress: Progress | None,
    ) -> None:
        self.source, self.snapshot = source, snapshot
        self._workers, self._progress = workers, progress
        self._shares = shares_of(source.kernel.module, launch)
        self._is_entangled = self._shares.number == 1

    def run(self, job: Job, memory: GlobalMemory, prints: bool = False) -> Outcome:
        """`memory` must hold what the snapshot does."""
        if not self._is_entangled:
            with contextlib.suppress(Entangled):
                return self._in_shares(job, memory)
            self._is_entangled = True
            self._restore(memory)
        return self._together(job, memory, [_print] * prints)

    def _together(self, job: Job, memory: GlobalMemory, listeners: list[Listener]) -> Outcome:
        performer = Performer(self.source, job, memory, *listeners)
        outcome = performer.run(self._progress)
        outcome.written, outcome.last_stores = performer.reads.written, performer.reads.last_stores
        return outcome

    def _in_shares(self, job: Job, memory: GlobalMemory) -> Outcome:
        outcome, ledger, finished = Outcome(), Ledger(memory), 0
        size = math.prod(job.launch.cluster)

        def report() -> None:
            if self._progress:
                self._progress(finished * size, self._shares.clusters * size)

        with Crew(self.source, job, self.snapshot, self._shares, self._workers) as crew:
            for index, result in enumerate(crew.results(report)):
                ledger.enter(result.uses)
                outcome.add(result.outcome)
                if outcome.fault:
                    break
                finished += len(self._shares.clusters_of(index))
                report()
        outcome.written, outcome.last_stores = ledger.incomplete_outputs(), ledger.last_stores
        return outcome

    def _restore(self, memory: GlobalMemory) -> None:
        with contextlib.closing(self.snapshot.open()) as initial:
            for buffer, original in zip(memory.buffers, initial.buffers, strict=True):
                if not buffer.is_read_only:
                    buffer.bytes[:] = original.bytes


def _print(device: Device) -> None:
    device.events.listen(Printed, lambda printed: sys.stdout.write(printed.text))
