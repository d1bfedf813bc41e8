"""The barriers of a warp, a block and a cluster, and fences."""

import collections
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.barrier import Round, RoundAwaited, RoundEnded, current_round
from mosaic_sim.machine.masks import WARP, WARPGROUP, Mask, mask_from_bits, warp_bits
from mosaic_sim.machine.state import Move, Outcome, Threads, Wait
from mosaic_sim.ops.decoding import ORDERING, Op, Step, instruction, nothing, without_effect
from mosaic_sim.ops.operands import reader, uniform, writer
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate
from mosaic_sim.ptx.types import DTYPES

_NAMES = [f"barrier {index}" for index in range(16)]
_REDUCTIONS: dict[str, Callable[[list[bool]], int]] = {"and": all, "or": any, "popc": sum}


class _ClusterTickets(dict[int, Round]):
    """By warp of a warpgroup: the round that it has arrived at and not yet waited for."""


def _threads_of(t: Threads, warp: int) -> Mask:
    return mask_from_bits(t.mask.bits & warp_bits(warp))


def _voter(op: Op) -> Callable[[Threads, Mask, Round], None]:
    """Adds a warp's predicates to a round, at whose end the warp gets the reduction of all."""
    reduce, type_ = _REDUCTIONS[op.choice(*_REDUCTIONS)], op.choice("pred", "u32")
    write, predicate = writer(op.operands[0], type_), reader(op.operands[-1], "pred")

    def vote(t: Threads, mask: Mask, round_: Round) -> None:
        voters = Threads(t.warpgroup, mask, t.pc)
        round_.votes += predicate(t)[mask.lanes].tolist()
        round_.events.listen(
            RoundEnded,
            lambda _: write(voters, np.full(WARPGROUP, reduce(round_.votes), DTYPES[type_])),
        )

    return vote


@instruction("bar", "barrier", converges=WARP)
def _named_barrier(op: Op) -> Step:
    op.ignore("cta", "aligned")
    form = op.choice("sync", "arrive", "red")
    vote, operands = (_voter(op), op.operands[1:-1]) if form == "red" else (None, op.operands)
    number, *counts = (reader(operand, "u32") for operand in operands)

    def step(t: Threads) -> Outcome:
        numbers, threads, tickets = number(t), counts[0](t) if counts else None, {}
        for warp in t.mask.warps:
            first = (mask := _threads_of(t, warp)).lanes.item(0)
            index, count = numbers.item(first), None if threads is None else threads.item(first)
            if index >= len(_NAMES) or (count is not None and (count % WARP or not count)):
                raise UndefinedBehavior(
                    f"a block has barriers 0 to {len(_NAMES) - 1}, for multiples of {WARP} "
                    f"threads, but this is barrier {index} for {count or 'all'}"
                )
            round_ = tickets[warp] = current_round(t.block, _NAMES[index], count)
            round_.arrive(t.warpgroup, warp)
            if vote:
                vote(t, mask, round_)
        for round_ in tickets.values():
            round_.announce()
        return None if form == "arrive" else _hold(t, tickets)

    return step


def _hold(t: Threads, tickets: dict[int, Round]) -> Outcome:
    """Takes each warp's round. Warps that wait for the same one stay together."""
    waiting: dict[Round, int] = collections.defaultdict(int)
    for warp, round_ in tickets.items():
        waiting[round_] |= t.mask.bits & warp_bits(warp)
    for round_, bits in waiting.items():
        if round_.events:
            round_.events.emit(RoundAwaited(t.warpgroup, mask_from_bits(bits).warps))
    return [
        Move(mask_from_bits(bits), wait=Wait(round_.is_over, round_.describe_wait))
        for round_, bits in waiting.items()
        if not round_.is_over()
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
    op.ignore(ORDERING, "aligned")

    def step(t: Threads) -> None:
        tickets = t.warpgroup.unit(_ClusterTickets)
        for warp in t.mask.warps:
            if warp in tickets:
                raise UndefinedBehavior(
                    "a warp arrives at the cluster barrier twice without waiting"
                )
            tickets[warp] = _cluster_round(t)
            tickets[warp].arrive(t.warpgroup, warp)
            tickets[warp].announce()

    return step


@instruction("barrier.cluster.wait", converges=WARP)
def _cluster_wait(op: Op) -> Step:
    op.ignore(ORDERING, "aligned")

    def step(t: Threads) -> Outcome:
        tickets = t.warpgroup.unit(_ClusterTickets)
        rounds = {w: tickets.pop(w) if w in tickets else _cluster_round(t) for w in t.mask.warps}
        return _hold(t, rounds)

    return step


def _cluster_round(t: Threads) -> Round:
    return current_round(t.block.cluster, "the cluster barrier")


_PROXIES = r"proxy|alias|async|global|(shared|sync_restrict|async|tensormap)::[\w:]+"
without_effect("fence", "membar", ignores=(ORDERING, _PROXIES, "gl", "mbarrier_init"))
