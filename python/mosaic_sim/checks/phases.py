"""What an mbarrier orders, and whether its waiters can tell its phases apart.

A wait names only a parity. It means one phase only if the waiter knows that the phase before has
ended, and if the phase after cannot end until the wait is over.
"""

from collections.abc import Callable

import numpy as np

from mosaic_sim.checks.findings import Checks, SkippedPhase
from mosaic_sim.checks.order import EPOCH, NOBODY, Meeting, Order, Stream
from mosaic_sim.errors import Site
from mosaic_sim.machine import Block, Deferred, Threads, Warpgroup
from mosaic_sim.masks import Mask
from mosaic_sim.types import Array


class PhaseHistory:
    def __init__(
        self,
        order: Order,
        checks: Checks,
        block: Block,
        name: str,
        stamp_writes: Callable[[Block, int], None],
    ) -> None:
        """`stamp_writes` gives the operation that is completing the stamp of a phase."""
        self._order, self._checks, self._block, self._name = order, checks, block, name
        self._stamp_writes, self._actor = stamp_writes, order.barrier_actor(name)
        # A barrier that is initialized again goes on counting.
        self._first = int(order.clocks[:, self._actor].max()) // EPOCH
        self._phase = 0
        self._current, self._previous = Meeting(order), Meeting(order)
        self._previous.end()
        self._ended_at: Site | None = None
        # By phase and warpgroup: which warps wait, in which epochs, and where.
        self._waits: dict[int, dict[Warpgroup, list[tuple[Array, Array, Site]]]] = {}

    def signal(self, delivers_bytes: bool) -> None:
        """An arrival, or the completion of a copy, by whoever is acting."""
        order, actor = self._order, self._block.device.actor
        if isinstance(actor, Threads):
            self._current.arrive(order.warps(actor))
        elif isinstance(actor, Deferred) and (view := actor.viewpoint):
            self._current.add(view.clocks.max(axis=0))
            if view.stream is not None:
                own = view.warps + order.actor(view.stream, 0)
                self._current.clock[own] = np.maximum(self._current.clock[own], view.epochs)
            elif delivers_bytes:
                stamp = self._epoch(self._phase) * EPOCH | self._actor
                self._stamp_writes(self._block, stamp if self._actor != NOBODY else 0)

    def end_phase(self) -> None:
        ended, self._ended_at = self._current, self._block.device.actor_site
        ended.add(self._previous.clock)
        ended.clock[self._actor] = (self._epoch(self._phase) + 1) * EPOCH - 1
        known = ended.clock[self._order.actors(Stream.WARP)]
        for waits in self._waits.pop(self._phase - 1, {}).values():
            # Pallas treats a warpgroup as one thread, whose warps are never a whole phase apart.
            if all((known[warps] < epochs).all() for warps, epochs, _ in waits):
                warps, _, site = waits[0]
                problem = "the next phase can end before it has waited"
                self._report(int(warps[0]), site, self._phase - 1, problem)
        ended.end()
        self._previous, self._current = ended, Meeting(self._order)
        self._phase += 1

    def wait(self, t: Threads, mask: Mask, blocks: bool) -> None:
        """For the phase under way if `blocks`, and otherwise for the one before."""
        order, phase = self._order, self._phase - (not blocks)
        warps = order.warps(t, mask.warps)
        known = order.clocks[warps, self._actor]
        if phase > 0 and self._actor != NOBODY and known.min() < self._epoch(phase - 1) * EPOCH:
            self._report(
                int(warps[known.argmin()]),
                t.site,
                phase - 1,
                "it waits for a later one without knowing that this has ended",
            )
        (self._current if blocks else self._previous).wait(warps)
        # A warp that knew the phase had ended has already waited for it, or needs not.
        if phase >= 0 and (is_news := known < self._epoch(phase) * EPOCH).any():
            order.epochs[warps] += EPOCH
            waiting = warps[is_news]
            waits = self._waits.setdefault(phase, {}).setdefault(t.warpgroup, [])
            waits.append((waiting, order.epochs[waiting], t.site))

    def _epoch(self, phase: int) -> int:
        return self._first + phase + 1

    def _report(self, warp: int, site: Site, phase: int, problem: str) -> None:
        who = self._order.describe(warp)
        message = f"{who} can miss phase {phase} of {self._name}: {problem}"
        notes = [("a phase ends here", self._ended_at)] if self._ended_at else []
        self._checks.report(SkippedPhase(message, notes), site, who)
