"""Checks each access to a cluster's shared and tensor memory against the earlier ones."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks import reports
from mosaic_sim.checks.findings import Checks
from mosaic_sim.checks.opcodes import Stream, is_async_proxy, is_atomic, stream_of
from mosaic_sim.checks.order import ACTOR, ATOMIC, EPOCH, PC_SHIFT, Order, Viewpoint
from mosaic_sim.checks.pipelines import Pipelines
from mosaic_sim.checks.shadow import Access, Found, Shadow
from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ptx.types import Array

_NEVER = np.iinfo(np.int64).max
_TRY_CANCEL = "clusterlaunchcontrol.try_cancel"
# These take effect in the simulator as soon as they are issued.
_PROMPT = (Stream.WARP, Stream.TMEM_LOAD, Stream.TMEM_STORE)


class Place(NamedTuple):
    """One block's shared or tensor memory."""

    block: Block
    shadow: Shadow
    is_shared: bool
    # Says where a cell is.
    describe: Callable[[int], str]


class _Present(NamedTuple):
    """The access that is being checked."""

    place: Place
    access: Access
    view: Viewpoint
    is_write: bool


class _Conflict(NamedTuple):
    # What a report takes: the present access, the cell, and the earlier access.
    sides: tuple[reports.Side, str, reports.Side]
    # The earlier access's.
    stamp: int
    # Which of the warps of the present access it is.
    owner: int
    lacks_only_fence: bool


class RaceDetector:
    def __init__(self, order: Order, checks: Checks) -> None:
        self.order, self.checks, self._device = order, checks, order.cluster.device
        # The accesses of the operation that is completing on an mbarrier.
        self._unstamped: list[_Present] = []
        # The blocks into whose shared memory a thread of another has stored.
        self._stored_into: set[Block] = set()
        self._pipelines = Pipelines(order)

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
        opcode = self._device.instruction.opcode
        view = self._viewpoint(opcode)
        marks = actor.pc << PC_SHIFT | ATOMIC * is_atomic(opcode)
        first_actor = self.order.actor(view.stream or Stream.WARP, 0)
        stamps = view.epochs + view.warps + (marks + first_actor - (EPOCH - 1))
        owners = None if len(view.warps) == 1 else self._owners(len(rows), quarters)
        follows = None
        if view.stream is Stream.TENSOR_CORE and not place.is_shared:
            follows = functools.partial(self._pipelines.follows, stamps.item(0), view.clocks)
        access = Access(rows, width, *bounds, self._known(view, place), owners, stamps, follows)

        clocks, present = access.clocks, _Present(place, access, view, is_write)
        if not place.is_shared and view.stream is not Stream.WARP:
            clocks = self._as_of_tensor_fences(view, clocks)
        conflicts = list(place.shadow.unordered_reads(access, clocks)) if is_write else []
        if conflicts and place.is_shared:
            conflicts = list(place.shadow.unordered_reads(access, self._with_represented(clocks)))
        if not conflicts and is_write and _TRY_CANCEL in opcode:
            conflicts = list(place.shadow.unordered_reads(access, self._as_of_proxy_fences(clocks)))
        if place.is_shared and is_async_proxy(opcode):
            clocks = self._as_of_proxy_fences(clocks)
        written = place.shadow.unordered_writes(access, clocks)
        benign = None
        if (conflicts or written) and is_write and is_silent and view.stream is Stream.WARP:
            benign = is_silent()
        for found in conflicts:
            self._report(present, False, found, benign)
        if written:
            self._report(present, True, written, benign)
        if place.is_shared and actor.warpgroup.block is not place.block:
            if is_write and view.stream is Stream.WARP:
                self._stored_into.add(place.block)
                self.order.stored_remotely(view.warps)
        elif place.is_shared and place.block in self._stored_into and not written:
            self._check_scopes(present)

        if view.stream is None:
            self._unstamped.append(present)
        elif not is_write:
            place.shadow.read(access, (view.stream, int(view.warps[0]) // 4))
        elif (shared_rows := place.shadow.write(access)) is not None:
            place.shadow.forget(shared_rows, width)  # Each writer may rely on its own copy.
        if benign is not None:
            place.shadow.forget(rows[benign], width)

    def stamp_completed(self, block: Block, stamp: int) -> None:
        """The completing operation's accesses are ordered by an mbarrier of `block`."""
        here = [each for each in self._unstamped if each.place.block is block or not each.is_write]
        for place, access, _, is_write in (chosen := here or self._unstamped):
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
            return self.order.issued[actor]
        view = self.order.viewpoint(actor, stream_of(opcode))
        if view.stream is not Stream.WGMMA:
            return view
        # Every warp reads all of B, and the first stands for all when they wait.
        clocks = np.minimum.reduce(view.clocks, keepdims=True)
        return Viewpoint(view.stream, view.warps[:1], clocks, view.epochs[:1], view.tensor_clock)

    def _owners(self, count: int, quarters: Array | None) -> Array:
        mask, chosen = self._device.actor.mask, self._device.selection
        if quarters is None:
            if chosen is None and (mask.is_full or count != len(mask.lanes)):
                return _in_equal_parts(count, len(mask.warps))  # Each warp moves as many rows.
            quarters = mask.lanes[slice(None) if chosen is None else chosen] // WARP
        return quarters if len(mask.warps) == 4 else np.searchsorted(mask.warps, quarters)

    def _known(self, view: Viewpoint, place: Place) -> Array:
        """The clocks, with the order that the hardware keeps without being asked."""
        order, clocks = self.order, view.clocks
        if place.is_shared or view.stream is Stream.TENSOR_CORE:
            return clocks
        clocks = clocks.copy()
        if view.stream is Stream.WARP:
            # JAX frees tensor memory after a barrier, and leaves it to the hardware to wait.
            for stream in (Stream.TENSOR_CORE, Stream.TMEM_LOAD, Stream.TMEM_STORE):
                clocks[:, order.actors(stream)] = clocks[:, order.actors(Stream.WARP)]
            return clocks
        # A warp's store follows its own loads and stores.
        for stream in {Stream.TMEM_LOAD, view.stream or Stream.TMEM_LOAD}:
            clocks[np.arange(len(clocks)), view.warps + order.actor(stream, 0)] = _NEVER
        return clocks

    def _with_represented(self, clocks: Array) -> Array:
        known, warps = clocks.copy(), self.order.actors(Stream.WARP)
        represented = clocks[:, self.order.actors(Stream.REPRESENTED)]
        known[:, warps] = np.maximum(clocks[:, warps], represented)
        return known

    def _as_of_proxy_fences(self, clocks: Array) -> Array:
        fenced = clocks.copy()
        fenced[:, self.order.actors(Stream.WARP)] = clocks[:, self.order.actors(Stream.FENCED)]
        return fenced

    def _as_of_tensor_fences(self, view: Viewpoint, clocks: Array) -> Array:
        """JAX puts no such fences between the loads and stores of one warpgroup."""
        actors, fenced = self.order.actors, clocks.copy()
        if view.stream is not Stream.TENSOR_CORE:
            fenced[:, actors(Stream.TENSOR_CORE)] = view.tensor_clock[actors(Stream.TENSOR_CORE)]
        released = view.tensor_clock[actors(Stream.TENSOR_FENCED)].copy()
        released.reshape(-1, 4)[view.warps[0] // 4] = _NEVER
        for stream in (Stream.TMEM_LOAD, Stream.TMEM_STORE):
            np.minimum(fenced[:, actors(stream)], released, out=fenced[:, actors(stream)])
        return np.minimum(fenced, clocks, out=fenced)

    def _check_scopes(self, present: _Present) -> None:
        """For a block's access to its own memory, which comes after all the writes there."""
        place, access, _, _ = present
        actors, own = self.order.actors, self.order.warps_in(place.block)
        for scope, wording in (
            (Stream.IN_JAX_SCOPE, reports.NARROW_WAIT),
            (Stream.IN_SCOPE, reports.NARROW_SCOPE),
        ):
            clocks = access.clocks.copy()
            visible = clocks[:, actors(scope)]
            visible[:, own] = _NEVER
            clocks[:, actors(Stream.WARP)] = visible
            if found := place.shadow.unordered_writes(access, clocks):
                for conflict in self._conflicts(present, True, found):
                    wording.report(self.checks, *conflict.sides)
                return

    def _report(
        self, present: _Present, was_write: bool, found: Found, benign: Array | None
    ) -> None:
        place, access, view, _ = present
        if benign is not None:
            found = found[0] & ~benign[:, None], found[1]
        for conflict in self._conflicts(present, was_write, found):
            sides, stamp, owner, lacks_only_fence = conflict
            if lacks_only_fence and not place.is_shared:
                reports.MISSING_TCGEN05_FENCE.report(self.checks, *sides)
            elif lacks_only_fence and was_write:
                reports.MISSING_PROXY_FENCE.report(self.checks, *sides)
            elif lacks_only_fence:
                reports.MISSING_CANCEL_FENCE.report(self.checks, *sides)
            elif mmas := self._pipelines.differing(stamp, access.stamps.item(owner)):
                reports.UNPIPELINED_MMAS.report(self.checks, *sides, mmas=mmas)
            elif self._overtook(stamp, view.clocks[owner]):
                reports.RACE.report(self.checks, *sides[::-1])
            else:
                reports.RACE.report(self.checks, *sides)

    def _conflicts(self, present: _Present, was_write: bool, found: Found) -> Iterator[_Conflict]:
        """One cell for each earlier instruction, and for each way in which it is not ordered."""
        (place, access, view, is_write), (unordered, stamps) = present, found
        owners = np.zeros(len(stamps), int) if access.owners is None else access.owners
        is_after_read = place.is_shared and not was_write
        known = self._with_represented(access.clocks) if is_after_read else access.clocks
        lacks_only_fence = known[owners[:, None], stamps & ACTOR] >= stamps
        kinds = np.where(unordered, (stamps % EPOCH >> PC_SHIFT) * 2 + lacks_only_fence, -1)
        for kind in np.unique(kinds[unordered]).tolist():
            row, cell = np.argwhere(kinds == kind)[0]
            stamp, owner = int(stamps[row, cell]), int(owners[row])
            where = place.describe(int(access.rows[row]) * access.width + int(cell))
            who = self.order.describe(int(view.warps[owner]))
            now = reports.Side(view.stream, who, is_write, self._device.instruction.site)
            stream, warp = self.order.owner(stamp & ACTOR)
            other = None if warp is None else self.order.describe(warp)
            then = reports.Side(stream, other, was_write, self.order.instruction_of(stamp).site)
            yield _Conflict((now, where, then), stamp, owner, bool(lacks_only_fence[row, cell]))

    def _overtook(self, stamp: int, clock_at_issue: Array) -> bool:
        """Whether a thread's access came between the issue of an operation and its late end."""
        stream, warp = self.order.owner(stamp & ACTOR)
        if isinstance(self._device.actor, Threads) or warp is None or stream not in _PROMPT:
            return False
        return bool(clock_at_issue[self.order.actor(Stream.WARP, warp)] < stamp)


@functools.lru_cache(maxsize=256)
def _in_equal_parts(count: int, parts: int) -> Array:
    return np.arange(count) * parts // count
