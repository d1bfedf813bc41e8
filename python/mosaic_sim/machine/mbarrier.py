"""The mbarrier object. Its state is kept beside shared memory, because its bits are opaque."""

from typing import NamedTuple

from mosaic_sim.machine.events import Events
from mosaic_sim.machine.masks import WARPGROUP, Mask
from mosaic_sim.machine.state import Block
from mosaic_sim.ptx.errors import Site, TooManyArrivals, UndefinedBehavior

SIZE = 8
MAX_COUNT = 2**20 - 1


class MBarrierInitialized(NamedTuple):
    barrier: "MBarrier"


class Signalled(NamedTuple):
    """An arrival, or else the completion of a copy."""

    delivers_bytes: bool


class PhaseAwaited(NamedTuple):
    mask: Mask
    # Whether it is the phase under way, and not the one before.
    blocks: bool


class PhaseEnded(NamedTuple):
    pass


_ARRIVAL, _DELIVERY, _END = Signalled(False), Signalled(True), PhaseEnded()


class MBarrier:
    def __init__(self, block: Block, offset: int, arrivals: int) -> None:
        if not 1 <= arrivals <= MAX_COUNT:
            raise UndefinedBehavior(f"an mbarrier takes 1 to {MAX_COUNT} arrivals, not {arrivals}")
        self.block, self.offset, self.name = block, offset, _name(block, offset)
        self.expected = self.pending = arrivals
        self.pending_bytes = 0
        # How many phases have completed.
        self.phase = 0
        self._last_arrival: Site | None = None
        self.events = Events()
        block.cluster.events.emit(MBarrierInitialized(self))

    def arrive(self, count: int = 1, joins_others: bool = False) -> None:
        """`joins_others` if threads of the same instruction have just arrived in this phase."""
        if not 1 <= count <= self.pending:
            raise TooManyArrivals(
                f"{self.name} gets more than its {self.expected} arrivals in phase {self.phase}"
                f"{self._in_warpgroups()}",
                [("the arrival before is here", self._last_arrival)] if self._last_arrival else [],
            )
        if not joins_others:
            self._last_arrival = self.block.device.instruction.site
            self.events.emit(_ARRIVAL)
        self.pending -= count
        self._complete_phase_if_done()

    def expect_tx(self, size: int) -> None:
        self.pending_bytes += size
        if abs(self.pending_bytes) > MAX_COUNT:
            raise UndefinedBehavior(
                f"the transaction count of {self.name} is {self.pending_bytes}, "
                f"but must stay within ±{MAX_COUNT}"
            )
        self._complete_phase_if_done()

    def complete_tx(self, size: int) -> None:
        if self.events:
            self.events.emit(_DELIVERY)
        self.expect_tx(-size)

    def describe(self) -> str:
        lacking = [f"{self.pending} of {self.expected} arrivals"] if self.pending else []
        if self.pending_bytes > 0:
            lacking.append(f"{self.pending_bytes} bytes")
        state = [f"lacks {' and '.join(lacking)}"] if lacking else []
        if self.pending_bytes < 0:
            state.append(f"got {-self.pending_bytes} bytes more than it expects")
        remark = self._in_warpgroups() if self.pending else ""
        return f"{self.name}, whose phase {self.phase} {' and '.join(state)}{remark}"

    def _in_warpgroups(self) -> str:
        """Pallas counts the threads of a warpgroup as one arrival."""
        count, rest = divmod(self.expected, WARPGROUP)
        return "" if rest else f" (num_arrivals={count}, of {WARPGROUP} threads each)"

    def _complete_phase_if_done(self) -> None:
        if self.pending == self.pending_bytes == 0:
            self.phase += 1
            self.pending = self.expected
            if self.events:
                self.events.emit(_END)


class _MBarriers(dict[int, MBarrier]):
    """A block's, by their offset in its shared memory."""


def initialize(block: Block, offset: int, arrivals: int) -> None:
    block.shared.check(offset, SIZE, "mbarrier", alignment=SIZE)
    block.unit(_MBarriers)[offset] = MBarrier(block, offset, arrivals)


def invalidate(block: Block, offset: int) -> None:
    mbarrier_in(block, offset)
    del block.unit(_MBarriers)[offset]


def mbarrier_in(block: Block, offset: int) -> MBarrier:
    if found := block.unit(_MBarriers).get(offset):
        return found
    block.shared.check(offset, SIZE, "mbarrier", alignment=SIZE)
    raise UndefinedBehavior(f"{_name(block, offset)} has not been initialized")


def _name(block: Block, offset: int) -> str:
    return f"the mbarrier at offset {offset - block.shared.start} of {block.name}"
