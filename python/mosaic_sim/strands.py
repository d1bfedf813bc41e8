"""Divergence: a warpgroup splits into strands, which join again where they meet."""

from mosaic_sim.machine import EXIT, Move, Threads, Warpgroup
from mosaic_sim.masks import mask_from_bits


def next_to_run(warpgroup: Warpgroup) -> Threads | None:
    """The strand that is furthest behind, so that it catches up with the others."""
    by_pc: dict[int, Threads] = {}
    for strand in list(warpgroup.strands):
        if strand.wait and not strand.wait.until():
            continue
        strand.wait = None
        first = by_pc.setdefault(strand.pc, strand)
        if first is not strand:
            first.mask = mask_from_bits(first.mask.bits | strand.mask.bits)
            first.gathers = False
            warpgroup.strands.remove(strand)
    runnable = [pc for pc, strand in by_pc.items() if not strand.gathers]
    return by_pc[min(runnable)] if runnable else None


def next_meeting(t: Threads, end: int) -> int:
    """The first instruction ahead at which another strand stands, or else `end`."""
    return min((other.pc for other in t.warpgroup.strands if other.pc > t.pc), default=end)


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
