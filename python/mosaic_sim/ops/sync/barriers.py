"""The barriers of a warp, a block and a cluster, and fences."""

import collections
from collections.abc import Callable

import numpy as np

from mosaic_sim.checks.order import Meeting
from mosaic_sim.machine.masks import WARP, WARPGROUP, Mask, mask_from_bits, warp_bits
from mosaic_sim.machine.state import Move, Outcome, Threads, Wait, Warpgroup
from mosaic_sim.ops.decoding import ORDERING, Op, Step, instruction, nothing
from mosaic_sim.ops.operands import reader, uniform, writer
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate
from mosaic_sim.ptx.types import DTYPES

_NAMED_BARRIERS = 16
_REDUCTIONS: dict[str, Callable[[list[bool]], int]] = {"and": all, "or": any, "popc": sum}


class _Round:
    """One use of a barrier. Without a thread count, it waits for all that have not exited."""

    def __init__(self, t: Threads, threads: int | None, members: list[Warpgroup]) -> None:
        self.threads, self._members = threads, members
        self._arrived: list[tuple[Warpgroup, int]] = []
        self._is_over = False
        # For `bar.red`: the predicates of all that have arrived, and who gets them.
        self.votes: list[bool] = []
        self.on_end: list[Callable[[list[bool]], None]] = []
        self._order = t.block.cluster.order
        self._meeting = self._order and Meeting(self._order)
        # The warps of the executing instruction, whose clocks are merged in one go.
        self._newcomers: list[int] = []

    def arrive(self, t: Threads, warp: int) -> None:
        self._arrived.append((t.warpgroup, warp))
        self._newcomers.append(warp)

    def publish(self) -> None:
        """Must follow an instruction's arrivals."""
        if self._order and self._meeting and self._newcomers:
            group, _ = self._arrived[-1]
            self._meeting.arrive(self._order.warps_of(group, tuple(self._newcomers)))
        self._newcomers.clear()

    def wait(self, t: Threads, mask: Mask) -> None:
        if self._order and self._meeting:
            self._meeting.wait(self._order.warps(t, mask.warps))

    def is_over(self) -> bool:
        """Is asked again and again, since a warp may exit instead of arriving."""
        if not self._is_over and self.missing_warps() <= 0:
            self._is_over = True
            self.publish()
            if self._meeting:
                self._meeting.end()
            for deliver in self.on_end:
                deliver(self.votes)
        return self._is_over

    def missing_warps(self) -> int:
        if self.threads is not None:
            return self.threads // WARP - len(self._arrived)
        present = sum(warp in group.live.warps for group, warp in self._arrived)
        return sum(len(group.live.warps) for group in self._members) - present


class _Barrier:
    def __init__(self) -> None:
        self._round: _Round | None = None

    def current(self, t: Threads, threads: int | None, members: list[Warpgroup]) -> _Round:
        if self._round is None or self._round.is_over():
            self._round = _Round(t, threads, members)
        elif None not in (threads, self._round.threads) and threads != self._round.threads:
            raise UndefinedBehavior(
                f"one barrier is used with both {self._round.threads} and {threads} threads at once"
            )
        return self._round


class _NamedBarriers(collections.defaultdict[int, _Barrier]):
    def __init__(self) -> None:
        super().__init__(_Barrier)


class _ClusterTickets(dict[int, _Round]):
    """By warp of a warpgroup: the round that it has arrived at and not yet waited for."""


def _threads_of(t: Threads, warp: int) -> Mask:
    return mask_from_bits(t.mask.bits & warp_bits(warp))


def _voter(op: Op) -> Callable[[Threads, Mask, _Round], None]:
    """Adds a warp's predicates to a round, at whose end the warp gets the reduction of all."""
    reduce, type_ = _REDUCTIONS[op.choice(*_REDUCTIONS)], op.choice("pred", "u32")
    write, predicate = writer(op.operands[0], type_), reader(op.operands[-1], "pred")

    def vote(t: Threads, mask: Mask, round_: _Round) -> None:
        voters = Threads(t.warpgroup, mask, t.pc)
        round_.votes += predicate(t)[mask.lanes].tolist()
        round_.on_end.append(
            lambda votes: write(voters, np.full(WARPGROUP, reduce(votes), DTYPES[type_]))
        )

    return vote


@instruction("bar", "barrier", converges=WARP)
def _named_barrier(op: Op) -> Step:
    op.ignore("cta", "aligned")
    form = op.choice("sync", "arrive", "red")
    vote, operands = (_voter(op), op.operands[1:-1]) if form == "red" else (None, op.operands)
    number, *counts = (reader(operand, "u32") for operand in operands)

    def step(t: Threads) -> Outcome:
        numbers, threads = number(t), counts[0](t) if counts else None
        tickets = []
        for warp in t.mask.warps:
            mask = _threads_of(t, warp)
            index = int(numbers[mask.lanes[0]])
            count = None if threads is None else int(threads[mask.lanes[0]])
            if index >= _NAMED_BARRIERS or (count is not None and (count % WARP or not count)):
                raise UndefinedBehavior(
                    f"a block has barriers 0 to {_NAMED_BARRIERS - 1}, for multiples of {WARP} "
                    f"threads, but this is barrier {index} for {count or 'all'}"
                )
            round_ = t.block.unit(_NamedBarriers)[index].current(t, count, t.block.warpgroups)
            round_.arrive(t, warp)
            if vote:
                vote(t, mask, round_)
            tickets.append((round_, f"barrier {index}", warp))
        for round_, _, _ in tickets:
            round_.publish()
        return None if form == "arrive" else _hold(t, tickets)

    return step


def _hold(t: Threads, tickets: list[tuple[_Round, str, int]]) -> Outcome:
    """Warps that wait for the same thing stay together."""
    waiting: dict[tuple[_Round, str], int] = collections.defaultdict(int)
    for round_, name, warp in tickets:
        waiting[round_, name] |= t.mask.bits & warp_bits(warp)
    for (round_, _), bits in waiting.items():
        round_.wait(t, mask_from_bits(bits))
    return [
        Move(mask_from_bits(bits), wait=_until_over(round_, name))
        for (round_, name), bits in waiting.items()
        if not round_.is_over()
    ] or None


def _until_over(round_: _Round, name: str) -> Wait:
    def reason() -> str:
        return f"waiting at {name}, which lacks {round_.missing_warps() * WARP} threads"

    return Wait(round_.is_over, reason)


@instruction("bar.warp.sync")
def _warp_barrier(op: Op) -> Step:
    if op.operands[0] in (Immediate(-1), Immediate(2**WARP - 1)):
        op.converges = WARP
        return nothing
    members = reader(op.operands[0], "u32")

    def step(t: Threads) -> None:
        for warp in t.mask.warps:
            mask = _threads_of(t, warp)
            named = uniform(members(t)[mask.lanes], "the member mask") << WARP * warp
            if named & t.warpgroup.live.bits & ~mask.bits:
                raise op.unsupported("part of a warp has to wait for another part")

    return step


@instruction("barrier.cluster.arrive", converges=WARP)
def _cluster_arrive(op: Op) -> Step:
    op.ignore(*ORDERING, "aligned")

    def step(t: Threads) -> None:
        cluster, tickets = t.block.cluster, t.warpgroup.unit(_ClusterTickets)
        for warp in t.mask.warps:
            if warp in tickets:
                raise UndefinedBehavior(
                    "a warp arrives at the cluster barrier twice without waiting"
                )
            tickets[warp] = cluster.unit(_Barrier).current(t, None, cluster.warpgroups)
            tickets[warp].arrive(t, warp)
            tickets[warp].publish()

    return step


@instruction("barrier.cluster.wait", converges=WARP)
def _cluster_wait(op: Op) -> Step:
    op.ignore(*ORDERING, "aligned")

    def step(t: Threads) -> Outcome:
        cluster, tickets = t.block.cluster, t.warpgroup.unit(_ClusterTickets)
        rounds = {
            warp: tickets.pop(warp)
            if warp in tickets
            else cluster.unit(_Barrier).current(t, None, cluster.warpgroups)
            for warp in t.mask.warps
        }
        return _hold(t, [(round_, "the cluster barrier", warp) for warp, round_ in rounds.items()])

    return step


@instruction("fence", "membar")
def _fence(op: Op) -> Step:
    op.ignore(*ORDERING, "gl", "proxy", "alias", "async", "global", "mbarrier_init")
    while op.match(r"(shared|sync_restrict|async|tensormap)::[\w:]+"):
        pass
    return nothing
