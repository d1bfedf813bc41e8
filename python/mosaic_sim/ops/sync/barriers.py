"""The barriers of a warp, a block and a cluster, and fences."""

import collections

from mosaic_sim.decoding import ORDERING, Op, Step, instruction, nothing
from mosaic_sim.errors import UndefinedBehavior
from mosaic_sim.machine import Move, Outcome, Threads, Wait, Warpgroup
from mosaic_sim.masks import WARP, Mask, mask_from_bits, warp_bits
from mosaic_sim.operands import reader, uniform
from mosaic_sim.syntax import Immediate

_NAMED_BARRIERS = 16


class _Barrier:
    """Counts whole warps. Without a thread count, it waits for all that have not exited."""

    def __init__(self) -> None:
        self.generation = 0
        self._arrived: list[tuple[Warpgroup, int]] = []
        self._threads: int | None = None
        self._members: list[Warpgroup] = []

    def arrive(self, t: Threads, warp: int, threads: int | None, members: list[Warpgroup]) -> int:
        """Returns the generation that the arrival belongs to."""
        self._release_if_full()
        if (
            self._arrived
            and (threads or 0) != (self._threads or 0)
            and None not in (threads, self._threads)
        ):
            raise UndefinedBehavior(
                f"one barrier is used with both {self._threads} and {threads} threads at once"
            )
        generation, self._threads, self._members = self.generation, threads, members
        self._arrived.append((t.warpgroup, warp))
        self._release_if_full()
        return generation

    def has_passed(self, generation: int) -> bool:
        self._release_if_full()  # A warp may have exited since the last arrival.
        return self.generation > generation

    def wait(self, generation: int, name: str) -> Wait:
        def reason() -> str:
            return f"waiting at {name}, which lacks {self._missing_warps() * WARP} threads"

        return Wait(lambda: self.has_passed(generation), reason)

    def _missing_warps(self) -> int:
        if self._threads is not None:
            return self._threads // WARP - len(self._arrived)
        present = sum(warp in group.live.warps for group, warp in self._arrived)
        return sum(len(group.live.warps) for group in self._members) - present

    def _release_if_full(self) -> None:
        if self._arrived and self._missing_warps() <= 0:
            self._arrived = []
            self.generation += 1


class _NamedBarriers(collections.defaultdict[int, _Barrier]):
    def __init__(self) -> None:
        super().__init__(_Barrier)


class _ClusterTickets(dict[int, int]):
    """By warp of a warpgroup: the generation that it has arrived at and not yet waited for."""


def _threads_of(t: Threads, warp: int) -> Mask:
    return mask_from_bits(t.mask.bits & warp_bits(warp))


@instruction("bar", "barrier", converges=WARP)
def _named_barrier(op: Op) -> Step:
    op.ignore("cta", "aligned")
    waits = op.choice("sync", "arrive") == "sync"
    number, *counts = (reader(operand, "u32") for operand in op.operands)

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
            barrier = t.block.unit(_NamedBarriers)[index]
            generation = barrier.arrive(t, warp, count, t.block.warpgroups)
            tickets.append((barrier, generation, f"barrier {index}", mask))
        return _hold(tickets) if waits else None

    return step


def _hold(tickets: list[tuple[_Barrier, int, str, Mask]]) -> Outcome:
    """Warps that wait for the same thing stay together."""
    waiting: dict[tuple[_Barrier, int, str], int] = collections.defaultdict(int)
    for barrier, generation, name, mask in tickets:
        if barrier.generation == generation:
            waiting[barrier, generation, name] |= mask.bits
    return [
        Move(mask_from_bits(bits), wait=barrier.wait(generation, name))
        for (barrier, generation, name), bits in waiting.items()
    ] or None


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
            tickets[warp] = cluster.unit(_Barrier).arrive(t, warp, None, cluster.warpgroups)

    return step


@instruction("barrier.cluster.wait", converges=WARP)
def _cluster_wait(op: Op) -> Step:
    op.ignore(*ORDERING, "aligned")

    def step(t: Threads) -> Outcome:
        barrier, tickets = t.block.cluster.unit(_Barrier), t.warpgroup.unit(_ClusterTickets)
        name = "the cluster barrier"
        return _hold(
            [
                (barrier, tickets.pop(warp, barrier.generation), name, _threads_of(t, warp))
                for warp in t.mask.warps
            ]
        )

    return step


@instruction("fence", "membar")
def _fence(op: Op) -> Step:
    op.ignore(*ORDERING, "gl", "proxy", "alias", "async", "global", "mbarrier_init")
    while op.match(r"(shared|sync_restrict|async|tensormap)::[\w:]+"):
        pass
    return nothing
