"""Executes a decoded instruction: for the threads that pass its guard, once enough have come."""

from typing import NamedTuple

from mosaic_sim.machine.events import Events
from mosaic_sim.machine.masks import Mask, mask_from_bits, mask_of, whole_groups
from mosaic_sim.machine.state import Move, Outcome, Threads
from mosaic_sim.ops.decoding import Decoded, Step
from mosaic_sim.ops.operands import Reader
from mosaic_sim.ptx.syntax import Instruction


class Reached(NamedTuple):
    """For the first time in a run. Only now can a handler begin to listen to the instruction."""

    instruction: Instruction
    events: Events


class Executing(NamedTuple):
    """`t.mask` has the threads that passed the guard."""

    t: Threads


class Executed(NamedTuple):
    t: Threads
    # Without the threads that wait for the rest of their group, and will come again.
    mask: Mask


class Issued(NamedTuple):
    """Like `Executed`, but with the threads that failed the guard."""

    t: Threads
    mask: Mask


def executor(decoded: Decoded, events: Events) -> Step:
    """An instruction that nobody listens to pays nothing for events."""
    step, guard, converges, _ = decoded
    if Executing in events or Executed in events:
        step = _emitting(step, events, Executed)
    if guard:
        step = _guarded(step, guard)
    if Issued in events:
        step = _emitting(step, events, Issued)
    return _converged(step, converges) if converges else step


def _emitting(step: Step, events: Events, kind: type[Executed | Issued]) -> Step:
    announces = kind is Executed and Executing in events

    def run(t: Threads) -> Outcome:
        if announces:
            events.emit(Executing(t))
        outcome, mask = step(t), t.mask
        for move in outcome if isinstance(outcome, list) else ():
            if move.gathers:
                mask = mask_from_bits(mask.bits & ~move.mask.bits)
        events.emit(kind(t, mask))
        return outcome

    return run


def _guarded(step: Step, guard: Reader) -> Step:
    def run(t: Threads) -> Outcome:
        passing = mask_of(guard(t)).bits & t.mask.bits
        if passing == t.mask.bits:
            return step(t)
        return (t.run_for(mask_from_bits(passing), step) or None) if passing else None

    return run


def _converged(step: Step, width: int) -> Step:
    def run(t: Threads) -> Outcome:
        present = t.mask.bits
        if t.mask.is_full:
            return step(t)
        ready = whole_groups(present, t.warpgroup.live.bits, width)
        if ready == present:
            return step(t)
        early = Move(mask_from_bits(present & ~ready), t.pc, gathers=True)
        return [early, *t.run_for(mask_from_bits(ready), step)]

    return run
