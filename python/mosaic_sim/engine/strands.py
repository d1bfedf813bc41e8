"""Divergence: a warpgroup splits into strands, which join again where they meet."""

import operator

from mosaic_sim.machine.masks import mask_from_bits, warp_bits
from mosaic_sim.machine.state import EXIT, Move, Threads, Warpgroup

_PC = operator.attrgetter("pc")


def next_in_lockstep(warpgroup: Warpgroup, end: int) -> tuple[Threads, int] | None:
    """The strand that is furthest behind, and the pc at which it has caught up with another."""
    t = None
    for strand in warpgroup.strands:
        if strand.wait:
            if not strand.wait.until():
                continue
            strand.wait = None
        if t:  # Mostly there is only one, which needs no joining.
            t = min(_joined(warpgroup)[0], key=_PC, default=None)
            break
        t = strand
    return (t, _next_meeting(t, end)) if t and not t.gathers else None


def next_by_warp(warpgroup: Warpgroup, end: int) -> tuple[Threads, int] | None:
    """The first warp that can run, on its own, so that it gets as far ahead as barriers let it."""
    runnable, gathered = _joined(warpgroup)
    if gathered:
        return gathered, gathered.pc + 1
    if not runnable:
        return None
    t = min(runnable, key=lambda strand: (strand.mask.warps[0], strand.pc))
    if others := t.mask.bits & ~warp_bits(t.mask.warps[0]):
        warpgroup.strands.append(Threads(warpgroup, mask_from_bits(others), t.pc))
        t.mask = mask_from_bits(t.mask.bits ^ others)
    return t, _next_meeting(t, end)


def _joined(warpgroup: Warpgroup) -> tuple[list[Threads], Threads | None]:
    """Merges the strands that have met. Gives those that can run, and one that was gathering."""
    gathered = None
    by_pc: dict[int, Threads] = {}
    for strand in list(warpgroup.strands):
        if strand.wait and not strand.wait.until():
            continue
        strand.wait = None
        first = by_pc.setdefault(strand.pc, strand)
        if first is not strand:
            first.mask = mask_from_bits(first.mask.bits | strand.mask.bits)
            gathered = first if first.gathers or strand.gathers else gathered
            first.gathers = False
            warpgroup.strands.remove(strand)
    return [strand for strand in by_pc.values() if not strand.gathers], gathered


def _next_meeting(t: Threads, end: int) -> int:
    """The first instruction ahead at which another strand stands, or else `end`."""
    for other in t.warpgroup.strands:
        if t.pc < other.pc < end:
            end = other.pc
    return end


def apply_moves(t: Threads, moves: list[Move]) -> None:
    """Replaces `t`, which has just executed the instruction at its pc."""
    warpgroup, staying = t.warpgroup, t.mask.bits
    warpgroup.strands.remove(t)
    for move in moves:
        staying &= ~move.mask.bits
        if move.pc == EXIT:
            warpgroup.live = mask_from_bits(warpgroup.live.bits & ~move.mask.bits)
            for other in warpgroup.strands:
                other.gathers = False  # They may have waited for these threads alone.
            continue
        strand = Threads(warpgroup, move.mask, t.pc + 1 if move.pc is None else move.pc)
        strand.wait, strand.gathers, strand.waits_at = move.wait, move.gathers, t.pc
        warpgroup.strands.append(strand)
    if staying:
        warpgroup.strands.append(Threads(warpgroup, mask_from_bits(staying), t.pc + 1))
