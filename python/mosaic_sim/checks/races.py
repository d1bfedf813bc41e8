"""Checks each access to a cluster's shared and tensor memory against the earlier ones."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks import reports
from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.findings import Checks
from mosaic_sim.checks.opcodes import Stream, is_async_proxy, is_async_store
from mosaic_sim.checks.order import ACTOR, EPOCH, PC_SHIFT, Delivered, Order, Viewpoint
from mosaic_sim.checks.paths import ValuesCompared
from mosaic_sim.checks.pipelines import Pipelines, copies_scales_or_metadata
from mosaic_sim.checks.shadow import Access, Found, Shadow
from mosaic_sim.checks.tensor_loads import TensorLoads
from mosaic_sim.machine.masks import WARPS
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ptx.types import Array

_NEVER = np.iinfo(np.int64).max
_TRY_CANCEL = "clusterlaunchcontrol.try_cancel"
# These take effect in the simulator as soon as they are issued.
_PROMPT = (Stream.WARP, Stream.REPLICATED, Stream.TMEM_LOAD, Stream.TMEM_STORE)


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
    def __init__(self, order: Order, checks: Checks, flow: Dataflow, loads: TensorLoads) -> None:
        self.order, self.checks, self._device = order, checks, order.cluster.device
        self._loads, self._writes_later = loads, flow.has_async_stores or flow.has_thread_copies
        # The accesses of the operation that is completing on an mbarrier.
        self._unstamped: list[_Present] = []
        # The blocks into whose shared memory a thread of another has stored.
        self._stored_into: set[Block] = set()
        self._pipelines = Pipelines(order)
        order.cluster.events.listen(Delivered, self._stamp_completed)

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

        `quarters` is as for `Order.owners`.
        """
        order, view = self.order, self.order.viewpoint()
        stamps = order.stamps(view, view.stream or Stream.WARP)
        owners = None if len(view.warps) == 1 else order.owners(len(rows), quarters)
        follows = None
        if view.stream is Stream.TENSOR_CORE and not place.is_shared:
            follows = functools.partial(self._pipelines.follows, stamps.item(0), view.clocks)
        access = Access(rows, width, *bounds, self._known(view, place), owners, stamps, follows)
        present = _Present(place, access, view, is_write)
        benign = None
        if place.is_shared:
            benign = self._check_shared(present, is_silent)
        else:
            self._check_tensor(present)

        if view.stream is None:
            self._unstamped.append(present)
        elif not is_write:
            place.shadow.read(access, (view.stream, int(view.warps[0]) // WARPS))
        elif (shared_rows := place.shadow.write(access)) is not None:
            # Each writer may rely on its own copy.
            together = order.stamps(view, Stream.REPLICATED)[:1]
            place.shadow.write(access._replace(rows=shared_rows, owners=None, stamps=together))
            order.stored_together(view.warps)
        if benign is not None:
            place.shadow.forget(rows[benign], width)

    def _check_shared(
        self, present: _Present, is_silent: Callable[[], Array] | None
    ) -> Array | None:
        """Returns the rows, if any, in which an unordered store does no harm."""
        place, access, view, is_write = present
        opcode, clocks = self._device.instruction.opcode, access.clocks
        if crosses_proxies := is_async_proxy(opcode) or _TRY_CANCEL in opcode:
            clocks = self._as_of_proxy_fences(clocks)
        read = list(place.shadow.unordered_reads(access, clocks)) if is_write else []
        if read and not crosses_proxies:
            read = list(place.shadow.unordered_reads(access, self._with_represented(clocks)))
        written = place.shadow.unordered_writes(access, clocks)
        benign = None
        if (read or written) and is_write and is_silent and view.stream is Stream.WARP:
            benign = is_silent()
            self.order.cluster.events.emit(ValuesCompared())
        for found in read:
            self._report(present, False, found, benign)
        if written:
            self._report(present, True, written, benign)
        elif crosses_proxies and self._writes_later:
            self._check_async_stores(present, clocks)
        if self._device.actor.warpgroup.block is not place.block:
            if is_write and view.stream is Stream.WARP:
                self._stored_into.add(place.block)
                self.order.stored_remotely(view.warps)
        elif place.block in self._stored_into and not written:
            self._check_scopes(present)
        return benign

    def _check_tensor(self, present: _Present) -> None:
        place, access, view, is_write = present
        clocks = access.clocks
        if view.stream is not Stream.WARP:
            clocks = self._as_of_tensor_fences(view, clocks)
        read = list(place.shadow.unordered_reads(access, clocks)) if is_write else []
        for found in read:
            self._report(present, False, found, None)
        if read and copies_scales_or_metadata(self._device.instruction.opcode):
            return  # The copy that it replaces ran before the MMA that has just been reported.
        if written := place.shadow.unordered_writes(access, clocks):
            self._report(present, True, written, None)

    def _stamp_completed(self, delivered: Delivered) -> None:
        block, stamp = delivered
        here = [each for each in self._unstamped if each.place.block is block or not each.is_write]
        for place, access, _, is_write in (chosen := here or self._unstamped):
            marks = int(access.stamps[0]) % EPOCH & ~ACTOR
            stamped = access._replace(owners=None, stamps=np.array([stamp | marks]))
            if is_write:
                place.shadow.write(stamped)
            else:
                place.shadow.read(stamped, None)
        self._unstamped = [e for e in self._unstamped if not any(e is done for done in chosen)]

    def _known(self, view: Viewpoint, place: Place) -> Array:
        """The clocks, with the order that the hardware keeps without being asked."""
        order, clocks = self.order, view.clocks
        if place.is_shared or view.stream is not Stream.WARP:
            return clocks
        # JAX frees tensor memory after a barrier, and leaves it to the hardware to wait.
        clocks = clocks.copy()
        for stream in (Stream.TENSOR_CORE, Stream.TMEM_LOAD, Stream.TMEM_STORE):
            clocks[:, order.actors(stream)] = clocks[:, order.actors(Stream.WARP)]
        return clocks

    def _with_represented(self, clocks: Array) -> Array:
        known, warps = clocks.copy(), self.order.actors(Stream.WARP)
        represented = clocks[:, self.order.actors(Stream.REPRESENTED)]
        known[:, warps] = np.maximum(clocks[:, warps], represented)
        return known

    def _as_of_proxy_fences(self, clocks: Array) -> Array:
        fenced = clocks.copy()
        fenced[:, self.order.of_threads] = clocks[:, self.order.fenced_of_threads]
        return fenced

    def _check_async_stores(self, present: _Present, fenced: Array) -> None:
        """These end on an mbarrier or in a group, as a bulk copy does, but in the generic proxy."""
        order, clocks = self.order, fenced.copy()
        clocks[:, order.actors(Stream.COPY)] = fenced[:, order.actors(Stream.FENCED_COPY)]
        if order.fenced_barriers:
            clocks[:, order.barriers] = fenced[:, order.fenced_barriers]
        if found := present.place.shadow.unordered_writes(present.access, clocks):
            for conflict in self._conflicts(present, True, found):
                opcode = order.instruction_of(conflict.stamp).opcode
                if is_async_store(opcode) or conflict.sides[2].stream is Stream.COPY:
                    reports.UNFENCED_ASYNC_STORE.report(self.checks, *conflict.sides)

    def _as_of_tensor_fences(self, view: Viewpoint, clocks: Array) -> Array:
        """JAX puts no such fences between the loads and stores of one warpgroup."""
        actors, fenced = self.order.actors, clocks.copy()
        if view.stream is not Stream.TENSOR_CORE:
            fenced[:, actors(Stream.TENSOR_CORE)] = view.tensor_clock[actors(Stream.TENSOR_CORE)]
        released = view.tensor_clock[actors(Stream.TENSOR_FENCED)].copy()
        released.reshape(-1, WARPS)[view.warps[0] // WARPS] = _NEVER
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
        if benign is not None:
            found = found[0] & ~benign[:, None], found[1]
        for conflict in self._conflicts(present, was_write, found):
            report = self._worded(present, conflict)
            if present.view.stream is Stream.TMEM_LOAD:
                self._loads.once_used(present.access.stamps.item(conflict.owner), report)
            elif conflict.sides[2].stream is Stream.TMEM_LOAD:
                self._loads.once_used(conflict.stamp, report)
            else:
                report()

    def _worded(self, present: _Present, conflict: _Conflict) -> Callable[[], None]:
        (place, access, view, _), (sides, stamp, owner, lacks_only_fence) = present, conflict
        now, _, then = sides
        opcode, wording = self._device.instruction.opcode, reports.RACE
        mmas = self._pipelines.differing(stamp, access.stamps.item(owner))
        if lacks_only_fence and not place.is_shared:
            wording = reports.MISSING_TCGEN05_FENCE
        elif lacks_only_fence and then.is_write:
            wording = reports.MISSING_PROXY_FENCE
        elif lacks_only_fence:
            is_response = _TRY_CANCEL in opcode
            wording = reports.MISSING_CANCEL_FENCE if is_response else reports.UNFENCED_REFILL
        elif mmas:
            wording = reports.UNPIPELINED_MMAS
        elif (now.stream, then.stream) == (Stream.TMEM_STORE, Stream.TMEM_LOAD):
            if now.warp == then.warp and self._loads.is_used_by(stamp, self._device.actor.pc):
                wording = reports.UNAWAITED_LOAD
        elif not place.is_shared and not then.is_write and copies_scales_or_metadata(opcode):
            if self._pipelines.was_issued(stamp, view.clocks):
                wording = reports.UNAWAITED_MMA
        elif self._overtook(stamp, view.clocks[owner]):
            sides = sides[::-1]
        return functools.partial(wording.report, self.checks, *sides, mmas=mmas)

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
