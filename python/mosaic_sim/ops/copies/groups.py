"""Completion by async-groups, which each thread commits and waits for on its own."""

from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.masks import WARP, WARPGROUP, mask_of
from mosaic_sim.machine.state import Move, Outcome, Threads, Wait
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import constant
from mosaic_sim.ptx.types import Array

# A wait that allows more groups than this to be pending waits for the older ones all the same.
_REMEMBERED_GROUPS = 64


class _Groups:
    """A warpgroup's operations complete in order, so their serial numbers tell which have."""

    def __init__(self) -> None:
        # How many have been issued, have read their source, and have completed.
        self.issued = self.read = self.completed = 0
        # The number of each thread's last operation: now, and at each commit, the newest first.
        self._latest = np.zeros(WARPGROUP, np.int64)
        self._committed = np.zeros((_REMEMBERED_GROUPS + 1, WARPGROUP), np.int64)

    def issue(self, threads: Array | int) -> int:
        self.issued += 1
        self._latest[threads] = self.issued
        return self.issued

    def commit(self, t: Threads) -> None:
        lanes = slice(None) if t.mask.is_full else t.mask.lanes
        self._committed[1:, lanes] = self._committed[:-1, lanes]
        self._committed[0, lanes] = self._latest[lanes]

    def wait(self, t: Threads, allowed: int, progress: Callable[[], int]) -> Outcome:
        """Holds only the warps that have something pending, so that a missing barrier shows."""
        if progress() == self.issued:
            return None
        needed = self._committed[min(allowed, _REMEMBERED_GROUPS)] * t.mask.array
        by_warp = needed.reshape(-1, WARP).max(axis=1)
        if (last := int(by_warp.max())) <= progress():
            return None
        held = mask_of(np.repeat(by_warp > progress(), WARP) & t.mask.array)
        return [Move(held, wait=Wait(lambda: progress() >= last, lambda: "waiting for its copies"))]


class _BulkGroups(_Groups):
    """Counted apart from those of `cp.async`."""


def defer_in_group(t: Threads, copy: Callable[[], None]) -> None:
    """A `cp.async` of all the executing threads."""
    groups = t.warpgroup.unit(_Groups)
    number = groups.issue(t.mask.lanes)

    def complete() -> None:
        copy()
        groups.completed = number

    t.defer(complete)


def defer_in_bulk_group(
    t: Threads, lane: int, read: Callable[[], Array], write: Callable[[Array], object]
) -> None:
    """One thread's copy. Threads run between its two halves, so `.read` promises no more."""
    groups = t.warpgroup.unit(_BulkGroups)
    number, in_transit = groups.issue(lane), []

    def read_source() -> None:
        in_transit.append(read())
        groups.read = number

    def write_destination() -> None:
        write(in_transit.pop())
        groups.completed = number

    t.defer(read_source)
    t.defer(write_destination)


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group")
def _commit(op: Op) -> Step:
    kind = _BulkGroups if "bulk" in op.name else _Groups
    return lambda t: t.warpgroup.unit(kind).commit(t)


@instruction("cp.async.wait_group", "cp.async.bulk.wait_group", "cp.async.wait_all")
def _wait(op: Op) -> Step:
    kind = _BulkGroups if "bulk" in op.name else _Groups
    only_reads, commits = kind is _BulkGroups and op.flag("read"), op.name.endswith("all")
    allowed = 0 if commits else constant(op.operands[0])

    def step(t: Threads) -> Outcome:
        groups = t.warpgroup.unit(kind)
        if commits:
            groups.commit(t)
        return groups.wait(t, allowed, lambda: groups.read if only_reads else groups.completed)

    return step
