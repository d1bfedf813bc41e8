"""Runs a grid in shares, each on its own and from what global memory held at the start.

A share gives the same in whichever process it runs, and whatever has run there before it.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from mosaic_sim.checks.opcodes import is_dependency_wait
from mosaic_sim.checks.paths import Path
from mosaic_sim.machine import special_registers
from mosaic_sim.machine.launch import Launch, cluster_count, resident_clusters
from mosaic_sim.machine.snapshot import Draft, Snapshot
from mosaic_sim.ptx.errors import Deadlock, StepLimit
from mosaic_sim.ptx.syntax import Module, Special
from mosaic_sim.runs.footprints import Entangled, Footprint, Use, aliasing, summary
from mosaic_sim.runs.jobs import Job, Outcome, Performer, Source

# After so many, the next share goes straight to the checks.
_NEW_KINDS_OF_A_TREND = 2
_CLOCKS = [Special(name) for name in special_registers.CLOCKS]


class Shares(NamedTuple):
    """Each is one cluster, or else all that one place on the GPU gets in turn."""

    number: int
    clusters: int

    def clusters_of(self, index: int) -> range:
        return range(index, self.clusters, self.number)


def shares_of(module: Module, launch: Launch) -> Shares:
    """There is only one if the whole grid has an order: of its prints, times, or early reads."""
    clusters, opcodes = cluster_count(launch), {each.opcode for each in module.instructions}
    if (
        clusters == 1
        or any(map(is_dependency_wait, opcodes))
        or any(function.name == "vprintf" for function in module.functions)
        or any(operand in _CLOCKS for each in module.instructions for operand in each.operands)
    ):
        return Shares(1, clusters)
    if any(opcode.startswith("clusterlaunchcontrol.try_cancel") for opcode in opcodes):
        return Shares(min(resident_clusters(module, launch), clusters), clusters)
    return Shares(clusters, clusters)


class Result(NamedTuple):
    outcome: Outcome
    uses: list[Use]


class _Runner:
    """Runs shares with the checks, or without."""

    def __init__(self, source: Source, job: Job, memory: Draft, finds_kinds: bool) -> None:
        self._memory, self._footprint = memory, Footprint(source.flow)
        self._path = Path(source.kernel.module) if finds_kinds else None
        listeners = [each.listen for each in (self._footprint, self._path) if each]
        self._performer = Performer(source, job, memory, *listeners)

    def run(self, clusters: range, tick: Callable[[], object]) -> tuple[Result, Hashable | None]:
        """Also gives their kind. None is like no other."""
        outcome = self._performer.run(lambda *_: tick(), clusters)
        uses, path = self._footprint.take(), self._path.take() if self._path else None
        # The report of a hang tells of the other clusters, which might also have ended it.
        is_alone = len(clusters) == 1 and all(use.is_write for use in uses)
        if isinstance(outcome.fault, Deadlock if is_alone else Deadlock | StepLimit):
            raise Entangled
        result = Result(outcome, summary(uses, self._memory))
        self._memory.undo()
        if outcome.fault or path is None:
            return result, None
        overlaps = aliasing(uses)
        return result, None if overlaps is None else (path, overlaps)


class ShareRunner:
    """Gets its shares in rising order. Of each kind, it puts the first through the checks.

    The others would only repeat its findings, of which a grid keeps the first.
    """

    def __init__(self, source: Source, job: Job, snapshot: Snapshot) -> None:
        self._memory, has_checks = snapshot.open(), job.checks is not None
        self._plain = _Runner(source, job._replace(checks=None), self._memory, has_checks)
        self._checked = _Runner(source, job, self._memory, True) if has_checks else None
        self._known: set[Hashable] = set()
        self._new_kinds_in_a_row = 0

    def close(self) -> None:
        self._memory.close()

    def run(self, clusters: range, tick: Callable[[], object]) -> Result:
        """Calls `tick` now and then. Raises `Entangled`."""
        # A kind shows only in a run, so a share of a new one may take two.
        if not self._checked or (self._known and self._new_kinds_in_a_row < _NEW_KINDS_OF_A_TREND):
            result, kind = self._plain.run(clusters, tick)
            if not self._checked or kind in self._known:
                self._new_kinds_in_a_row = 0
                return result
        result, kind = self._checked.run(clusters, tick)
        is_new = kind not in self._known
        self._new_kinds_in_a_row = self._new_kinds_in_a_row + 1 if is_new else 0
        if kind is not None:
            self._known.add(kind)
        return result
