"""Runs a grid: one cluster at a time, unless it waits for another."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from mosaic_sim.engine import hangs, strands
from mosaic_sim.machine.state import EXIT, Cluster, Device, Move, Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ptx.errors import MISMATCHES, Deadlock, SimulationError, Unsupported

# Gets the blocks that are finished and the blocks in all. It may raise, to stop the run.
Progress = Callable[[int, int], object]

_STEPS_BETWEEN_REPORTS = 20_000
# A spin loop that counts its tries never looks stuck, so other clusters start now and then.
_ROUNDS_BETWEEN_LAUNCHES = 16
# Start together once all wait, so that a wait sees the signals that it could be ended by.
_FEWEST_NEWCOMERS = 8
# To find the cause of a deadlock. With more left to start, the help names both possible causes.
_MOST_EXTRA_CLUSTERS = 256


class Schedule(NamedTuple):
    """As in `Program.run`."""

    step_limit: int | None
    lockstep: bool
    progress: Progress | None


class Code(NamedTuple):
    """A kernel's instructions, by pc."""

    steps: list[Step]
    # The pc at which each step ends, which is not the next if it does a whole stretch.
    following: list[int]
    # Makes what has run so far faster. That takes time, so a short run goes without.
    fuse: Callable[[], None]


class Scheduler:
    def __init__(self, device: Device, code: Code, schedule: Schedule) -> None:
        self._device, self._code, self._progress = device, code, schedule.progress
        self._step_limit = math.inf if schedule.step_limit is None else schedule.step_limit
        self._next_turn = strands.next_in_lockstep if schedule.lockstep else strands.next_by_warp
        self._running: list[Cluster] = []
        self._room = device.resident_clusters
        self._end = len(code.steps)

    def run(self) -> None:
        self._report()
        while self._running or self._launch():
            if not self._run_round():
                raise self._deadlock()

    def _run_round(self) -> bool:
        """False if nothing can go on."""
        device, steps_before = self._device, self._device.steps
        device.round += 1
        for cluster in list(self._running):
            self._run_cluster(cluster)
        if device.steps == steps_before:
            # Each newcomer may wake all the others, so their number doubles.
            newcomers = max(len(self._running), _FEWEST_NEWCOMERS)
            return sum(self._launch() for _ in range(newcomers)) > 0
        if device.round % _ROUNDS_BETWEEN_LAUNCHES == 0:
            self._launch()
        return True

    def _deadlock(self) -> Deadlock:
        """The size of the grid is not to blame if the kernel also hangs on a GPU that holds it."""
        device, stuck = self._device, set(self._running)
        error, unstarted = (
            hangs.deadlock(self._running),
            device.cluster_count - device.clusters_taken,
        )
        if 0 < unstarted <= _MOST_EXTRA_CLUSTERS:
            self._room += unstarted
            with contextlib.suppress(SimulationError):
                while stuck.issubset(self._running):
                    if not self._run_round():
                        return hangs.deadlock(self._running)
        return error

    def _launch(self) -> bool:
        if len(self._running) >= self._room:
            return False
        if origin := self._device.take_cluster():
            self._running.append(Cluster(self._device, origin))
        return origin is not None

    def _run_cluster(self, cluster: Cluster) -> None:
        device, next_turn, end = self._device, self._next_turn, self._end
        while True:
            steps_before = device.steps
            for warpgroup in cluster.warpgroups:
                while turn := next_turn(warpgroup, end):
                    self._advance(*turn)
            if device.steps == steps_before and not self._complete_some(cluster):
                break
        waiting = hangs.strands_of([cluster])
        if not waiting:
            self._running.remove(cluster)
            cluster.finish()
            self._report()
        elif not any(t.wait and t.wait.is_global for t in waiting):
            raise hangs.deadlock([cluster])

    def _complete_some(self, cluster: Cluster) -> bool:
        """Up to the first operation that can let a thread go on. False if there is none."""
        while cluster.in_flight:
            oldest = self._device.actor = cluster.in_flight.popleft()
            try:
                oldest.complete()
            except MISMATCHES as error:
                raise self._cannot_execute(error) from error
            if oldest.can_end_waits:
                return True
        return False

    def _advance(self, t: Threads, stop: int) -> None:
        """Runs a strand until it jumps back, waits or reaches `stop`."""
        steps, following, _ = self._code
        self._device.actor, pc, executed, outcome = t, t.pc, 0, None
        try:
            while pc < stop:
                t.pc = pc
                outcome = steps[pc](t)
                executed += following[pc] - pc
                if outcome is None:
                    pc = following[pc]
                elif isinstance(outcome, int) and pc < outcome <= stop:
                    pc, outcome = outcome, None
                else:
                    break
        except MISMATCHES as error:
            raise self._cannot_execute(error) from error
        self._count(t, executed)
        if outcome is None:
            t.pc = pc
        elif not isinstance(outcome, int):
            strands.apply_moves(t, outcome)
        elif outcome == EXIT:
            strands.apply_moves(t, [Move(t.mask, EXIT)])
        else:
            t.pc = outcome

    def _cannot_execute(self, cause: Exception) -> Unsupported:
        return Unsupported(
            f"the simulator cannot execute {self._device.instruction.opcode} with these operands "
            f"({type(cause).__name__}: {cause})"
        )

    def _count(self, t: Threads, executed: int) -> None:
        cluster = t.block.cluster
        cluster.steps += executed
        self._device.steps += executed
        if cluster.steps > self._step_limit:
            raise hangs.step_limit(t, self._step_limit, len(self._running))
        if self._device.steps % _STEPS_BETWEEN_REPORTS < executed:
            self._code.fuse()
            self._report()

    def _report(self) -> None:
        device = self._device
        if self._progress:
            size = math.prod(device.launch.cluster)
            finished = device.clusters_taken - len(self._running)
            self._progress(finished * size, device.cluster_count * size)
