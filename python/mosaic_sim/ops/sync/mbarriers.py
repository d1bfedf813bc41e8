"""The `mbarrier` instructions."""

from collections.abc import Callable

import numpy as np

from mosaic_sim.machine import mbarrier
from mosaic_sim.machine.masks import WARPGROUP, Mask, by_value, mask_from_bits, mask_of
from mosaic_sim.machine.mbarrier import MBarrier, PhaseAwaited, mbarrier_in
from mosaic_sim.machine.spaces import locate_shared
from mosaic_sim.machine.state import Block, Move, Outcome, Threads, Wait
from mosaic_sim.ops.decoding import ORDERING, Op, Step, elementwise, instruction
from mosaic_sim.ops.operands import address_reader, reader, writer
from mosaic_sim.ops.polling import poll
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate, Operand, Sink

# The state that an arrival returns holds the phase above the pending count.
_PHASE_SHIFT = 32
_Groups = list[tuple[Block, int, Mask]]


def _targets(op: Op, operand: Operand) -> Callable[[Threads], _Groups]:
    """Takes the common modifiers. Gives the block, offset and threads of each mbarrier named."""
    op.ignore(ORDERING, "b64")
    space = op.space()
    address = address_reader(operand, space)
    return lambda t: [
        (*locate_shared(t, value, space), mask) for value, mask in by_value(t.mask, address(t))
    ]


@instruction("mbarrier.init", "mbarrier.inval", "mbarrier.expect_tx", "mbarrier.complete_tx")
def _change(op: Op) -> Step:
    verb, targets = op.name.removeprefix("mbarrier."), _targets(op, op.operands[0])
    amount = reader(Immediate(0) if verb == "inval" else op.operands[1], "u32")
    count = MBarrier.expect_tx if verb == "expect_tx" else MBarrier.complete_tx

    def step(t: Threads) -> None:
        for block, offset, mask in targets(t):
            amounts = amount(t)[mask.lanes].tolist()
            if verb == "init":
                mbarrier.initialize(block, offset, amounts[-1])
            elif verb == "inval":
                mbarrier.invalidate(block, offset)
            else:
                for size in amounts:
                    count(mbarrier_in(block, offset), size)

    return step


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(op: Op) -> Step:
    expects, must_not_complete = op.flag("expect_tx"), op.flag("noComplete")
    result, address, *rest = op.operands
    targets, write = _targets(op, address), writer(result, "b64")
    amount = reader(rest[0] if rest else Immediate(1), "u32")
    drops, has_result = op.name.endswith("drop"), not isinstance(result, Sink)

    def step(t: Threads) -> None:
        states = np.zeros(WARPGROUP, np.uint64)
        for block, offset, mask in targets(t):
            barrier, amounts = mbarrier_in(block, offset), amount(t)[mask.lanes].tolist()
            phase, arrivals = barrier.phase, len(amounts) if expects else sum(amounts)
            if not (has_result or drops) and arrivals <= barrier.pending:
                # At most the last thread completes the phase, so they can arrive as one.
                if expects:
                    barrier.expect_tx(sum(amounts))
                barrier.arrive(arrivals)
            else:
                last_phase = None
                for lane, value in zip(mask.lanes.tolist(), amounts, strict=True):
                    states[lane] = barrier.phase << _PHASE_SHIFT | barrier.pending
                    if expects:
                        barrier.expect_tx(value)
                    count = 1 if expects else value
                    barrier.expected -= count * drops
                    joins_others, last_phase = barrier.phase == last_phase, barrier.phase
                    barrier.arrive(count, joins_others)
            if must_not_complete and barrier.phase != phase:
                raise UndefinedBehavior(f"a noComplete arrival completes a phase of {barrier.name}")
        write(t, states)

    return step


@instruction("mbarrier.pending_count")
def _pending_count(op: Op) -> Step:
    return elementwise(op, lambda state: state.astype(np.uint32), "u32", op.choice("b64"))


def _incomplete_phases(op: Op) -> Callable[[Threads], list[tuple[MBarrier, Mask]]]:
    """Gives the threads that ask for a phase which has not completed, by their mbarrier."""
    by_parity, blocks = op.flag("parity"), op.name.endswith("try_wait")
    targets = _targets(op, op.operands[1])
    asked = reader(op.operands[2], "u32" if by_parity else "u64")

    def find(t: Threads) -> list[tuple[MBarrier, Mask]]:
        parities, found = (asked(t) if by_parity else asked(t) >> _PHASE_SHIFT) & 1, []
        for block, offset, mask in targets(t):
            barrier = mbarrier_in(block, offset)
            early = mask_of(mask.array & (parities == barrier.phase % 2))
            if barrier.events and early.bits != mask.bits:
                barrier.events.emit(PhaseAwaited(mask_from_bits(mask.bits ^ early.bits), False))
            if barrier.events and early.bits and blocks:
                barrier.events.emit(PhaseAwaited(early, True))
            if early.bits:
                found.append((barrier, early))
        return found

    return find


def _phase_end(barrier: MBarrier) -> Wait:
    phase = barrier.phase
    return Wait(lambda: barrier.phase != phase, lambda: f"waiting on {barrier.describe()}")


@instruction("mbarrier.try_wait")
def _try_wait(op: Op) -> Step:
    """Never times out, which the ISA allows: the time limit is the system's choice."""
    incomplete, write = _incomplete_phases(op), writer(op.operands[0], "pred")
    done = np.ones(WARPGROUP, bool)

    def step(t: Threads) -> Outcome:
        write(t, done)
        return [Move(mask, wait=_phase_end(barrier)) for barrier, mask in incomplete(t)] or None

    return step


@instruction("mbarrier.test_wait")
def _test_wait(op: Op) -> Step:
    incomplete, write = _incomplete_phases(op), writer(op.operands[0], "pred")

    def step(t: Threads) -> Outcome:
        early, done = incomplete(t), np.ones(WARPGROUP, bool)
        for _, mask in early:
            done[mask.lanes] = False
        write(t, done)
        if not early:
            return None
        ends = [_phase_end(barrier) for barrier, _ in early]
        return poll(t, lambda: any(end.until() for end in ends), early[0][0].describe())

    return step
