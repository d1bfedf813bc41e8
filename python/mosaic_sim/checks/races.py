"""Checks each access to a cluster's shared and tensor memory against the earlier ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.findings import Checks, MissingProxyFence, Race
from mosaic_sim.checks.observers import is_atomic, stream_of
from mosaic_sim.checks.order import ACTOR, ATOMIC, EPOCH, PC_SHIFT, Order, Stream, Viewpoint
from mosaic_sim.checks.shadow import Access, Shadow
from mosaic_sim.errors import Site
from mosaic_sim.machine import Block, Threads
from mosaic_sim.masks import WARP
from mosaic_sim.types import Array

_NEVER = np.iinfo(np.int64).max
_KINDS = {
    None: "a copy",
    Stream.TENSOR_CORE: "an MMA or a copy to TMEM",
    Stream.BULK_STORE: "a copy",
    Stream.COPY: "a copy",
    Stream.WGMMA: "a wgmma",
    Stream.TMEM_LOAD: "a load",
    Stream.TMEM_STORE: "a store",
}
# When each kind of access is over.
_ENDS = {
    None: "a copy is under way until a wait on its mbarrier returns",
    Stream.WARP: "only a barrier orders the accesses of different warps",
    Stream.TENSOR_CORE: "a tcgen05.mma or cp is under way until the mbarrier of a later "
    "tcgen05.commit completes",
    Stream.BULK_STORE: "a bulk copy may read its source until cp.async.bulk.wait_group returns",
    Stream.COPY: "a cp.async is under way until it is waited for",
    Stream.WGMMA: "a wgmma may read its operands until wgmma.wait_group returns",
    Stream.TMEM_LOAD: "a tcgen05.ld is under way until tcgen05.wait::ld returns",
    Stream.TMEM_STORE: "a tcgen05.st is under way until tcgen05.wait::st returns",
}


class Place(NamedTuple):
    """One block's shared or tensor memory."""

    block: Block
    shadow: Shadow
    is_shared: bool
    # Says where a cell is.
    describe: Callable[[int], str]


class RaceDetector:
    def __init__(self, order: Order, checks: Checks) -> None:
        self._order, self._checks, self._device = order, checks, order.cluster.device
        # The accesses of the operation that is completing on an mbarrier.
        self._unstamped: list[tuple[Place, Access, bool]] = []

    def access(
        self,
        place: Place,
        rows: Array,
        width: int,
        bounds: tuple[int, int],
        is_write: bool,
        is_silent: Callable[[], Array] | None = None,
        quarters: Array | None = None,
    ) -> None:
        """`is_silent` says for each row whether a write leaves it as it is.

        `quarters` has the warp of each row, within its warpgroup. Without it, the rows are in the
        order of the executing threads.
        """
        actor = self._device.actor
        opcode = self._device.module.instructions[actor.pc].opcode
        view = self._viewpoint(opcode)
        marks = actor.pc << PC_SHIFT | ATOMIC * is_atomic(opcode)
        stamps = (
            view.epochs
            - (EPOCH - 1 - marks)
            + view.warps
            + self._order.actor(view.stream or Stream.WARP, 0)
        )
        owners = None if len(view.warps) == 1 else self._owners(len(rows), quarters)
        access = Access(rows, width, *bounds, self._known(view, place), owners, stamps)

        conflicts = list(place.shadow.unordered_reads(access)) if is_write else []
        needs_fence = place.is_shared and _is_async_proxy(opcode)
        written = place.shadow.unordered_writes(
            access, self._fenced(access.clocks) if needs_fence else access.clocks
        )
        benign = None
        if (conflicts or written) and is_silent and view.stream is Stream.WARP:
            benign = is_silent()
        for found in conflicts:
            self._report(place, access, view, is_write, False, found, benign)
        if written:
            self._report(place, access, view, is_write, True, written, benign)

        if view.stream is None:
            self._unstamped.append((place, access, is_write))
        elif not is_write:
            place.shadow.read(access, (view.stream, int(view.warps[0]) // 4))
        elif (shared_rows := place.shadow.write(access)) is not None:
            place.shadow.forget(shared_rows, width)  # Each writer may rely on its own copy.
        if benign is not None:
            place.shadow.forget(rows[benign], width)

    def stamp_completed(self, block: Block, stamp: int) -> None:
        """The completing operation's accesses are ordered by an mbarrier of `block`."""
        here = [entry for entry in self._unstamped if entry[0].block is block or not entry[2]]
        for place, access, is_write in (chosen := here or self._unstamped):
            marks = int(access.stamps[0]) % EPOCH & ~ACTOR
            stamped = access._replace(owners=None, stamps=np.array([stamp and stamp | marks]))
            if is_write:
                place.shadow.write(stamped)
            else:
                place.shadow.read(stamped, None)
        self._unstamped = [e for e in self._unstamped if not any(e is done for done in chosen)]

    def _viewpoint(self, opcode: str) -> Viewpoint:
        actor = self._device.actor
        if not isinstance(actor, Threads):
            assert actor.viewpoint
            return actor.viewpoint
        view = self._order.viewpoint(actor, stream_of(opcode))
        if view.stream is not Stream.WGMMA:
            return view
        # Every warp reads all of B, and the first stands for all when they wait.
        return Viewpoint(
            view.stream, view.warps[:1], view.clocks.min(axis=0)[None], view.epochs[:1]
        )

    def _owners(self, count: int, quarters: Array | None) -> Array:
        mask, chosen = self._device.actor.mask, self._device.selection
        if quarters is None and (chosen is not None or count == len(mask.lanes)):
            quarters = mask.lanes[slice(None) if chosen is None else chosen] // WARP
        if quarters is None:  # Each warp moves as many rows.
            return np.arange(count) * len(mask.warps) // count
        return quarters if len(mask.warps) == 4 else np.searchsorted(mask.warps, quarters)

    def _known(self, view: Viewpoint, place: Place) -> Array:
        """The clocks, with the order that the hardware keeps without being asked."""
        order, clocks = self._order, view.clocks
        if place.is_shared:
            return clocks
        clocks = clocks.copy()
        if view.stream is Stream.TENSOR_CORE:
            # The tensor cores work in the order of issue.
            clocks[:, order.actors(view.stream)] = clocks[:, order.actors(Stream.WARP)]
            return clocks
        # A warp's store follows its own loads and stores.
        for stream in {Stream.TMEM_LOAD, view.stream or Stream.TMEM_LOAD}:
            clocks[np.arange(len(clocks)), view.warps + order.actor(stream, 0)] = _NEVER
        return clocks

    def _fenced(self, clocks: Array) -> Array:
        fenced = clocks.copy()
        fenced[:, self._order.actors(Stream.WARP)] = clocks[:, self._order.actors(Stream.FENCED)]
        return fenced

    def _report(
        self,
        place: Place,
        access: Access,
        view: Viewpoint,
        is_write: bool,
        was_write: bool,
        found: tuple[Array, Array],
        benign: Array | None,
    ) -> None:
        unordered, stamps = found
        if benign is not None:
            unordered = unordered & ~benign[:, None]
        pcs = np.where(unordered, stamps % EPOCH >> PC_SHIFT, -1)
        for pc in np.unique(pcs[unordered]).tolist():
            row, cell = np.argwhere(pcs == pc)[0]
            earlier = int(stamps[row, cell])
            owner = 0 if access.owners is None else access.owners[row]
            where = place.describe(int(access.rows[row]) * access.width + int(cell))
            who = self._order.describe(int(view.warps[owner]))
            now = _Side(_agent(view.stream, who), is_write, self._device.actor_site)
            stream, name = self._order.owner(earlier & ACTOR)
            other = "a copy" if stream is None else _agent(stream, name)
            then = _Side(other, was_write, self._device.module.instructions[pc].site)
            if access.clocks[owner, earlier & ACTOR] >= earlier:
                message = f"{now} {where} with no proxy fence since {then.agent} wrote it"
                self._checks.report(
                    MissingProxyFence(message, [("it is written here", then.site)]), now.site
                )
                continue
            # An operation completes late, so a thread that got there first came after its issue.
            is_thread = stream in (Stream.WARP, Stream.TMEM_LOAD, Stream.TMEM_STORE)
            if is_thread and not isinstance(self._device.actor, Threads):
                now, then, stream = then, now, view.stream
            message = (
                f"{now} {where}, and nothing orders that with {then.agent}, which {then.verb} it"
            )
            self._checks.report(
                Race(message, [(f"{then} it here", then.site)]), now.site, because=_ENDS[stream]
            )


class _Side(NamedTuple):
    agent: str
    is_write: bool
    site: Site

    @property
    def verb(self) -> str:
        return "writes" if self.is_write else "reads"

    def __str__(self) -> str:
        return f"{self.agent} {self.verb}"


def _agent(stream: Stream | None, warp: str) -> str:
    return warp if stream is Stream.WARP else f"{_KINDS[stream]} by {warp}"


def _is_async_proxy(opcode: str) -> bool:
    return opcode.startswith(("cp.async.bulk", "cp.reduce", "wgmma", "tcgen05.mma", "tcgen05.cp"))
