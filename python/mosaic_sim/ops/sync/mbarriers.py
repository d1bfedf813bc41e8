"""The `mbarrier` instructions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine import mbarrier
from mosaic_sim.machine.masks import WARPGROUP, Mask, mask_from_bits, mask_of
from mosaic_sim.machine.mbarrier import MBarrier, PhaseAwaited, mbarrier_in
from mosaic_sim.machine.spaces import locate_shared
from mosaic_sim.machine.state import Move, Outcome, Threads, Wait
from mosaic_sim.ops.decoding import ORDERING, Op, Step, elementwise, instruction
from mosaic_sim.ops.operands import distinct_address_reader, reader, recalled, writer
from mosaic_sim.ops.polling import poll
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate, Operand, register_slots

# The state that an arrival returns holds the phase above the pending count.
_PHASE_SHIFT = 32


class _Target(NamedTuple):
    """An mbarrier, and the threads that name it."""

    # Its block's.
    rank: int
    offset: int
    mask: Mask
    # Each thread's other operand.
    values: list[int]
    total: int


def _targets(op: Op, address: Operand, value: Operand) -> Callable[[Threads], list[_Target]]:
    """Takes the common modifiers."""
    op.ignore(ORDERING, "b64")
    space = op.space()
    addresses, values = distinct_address_reader(address, space), reader(value, "u32")

    def target(t: Threads, address: int, mask: Mask) -> _Target:
        block, offset = locate_shared(t, address, space)
        own = values(t)[mask.index].tolist()
        return _Target(block.rank, offset, mask, own, sum(own))

    return recalled((address, value), lambda t: [target(t, *each) for each in addresses(t)])


@instruction("mbarrier.init", "mbarrier.inval", "mbarrier.expect_tx", "mbarrier.complete_tx")
def _change(op: Op) -> Step:
    verb = op.name.removeprefix("mbarrier.")
    amount = Immediate(0) if verb == "inval" else op.operands[1]
    targets = _targets(op, op.operands[0], amount)
    count = MBarrier.expect_tx if verb == "expect_tx" else MBarrier.complete_tx

    def step(t: Threads) -> None:
        for rank, offset, _, amounts, _ in targets(t):
            block = t.block.cluster.blocks[rank]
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
    targets = _targets(op, address, rest[0] if rest else Immediate(1))
    write, drops = writer(result, "b64"), op.name.endswith("drop")
    has_result = any(op.module.mentions[slot] > 1 for slot in register_slots([result]))

    def step(t: Threads) -> None:
        states = np.zeros(WARPGROUP, np.uint64) if has_result else None
        for rank, offset, mask, amounts, total in targets(t):
            barrier = mbarrier_in(t.block.cluster.blocks[rank], offset)
            phase, arrivals = barrier.phase, len(amounts) if expects else total
            if not (has_result or drops) and arrivals <= barrier.pending:
                # At most the last thread completes the phase, so they can arrive as one.
                if expects:
                    barrier.expect_tx(total)
                barrier.arrive(arrivals)
            else:
                last_phase = None
                for lane, value in zip(mask.lanes.tolist(), amounts, strict=True):
                    if states is not None:
                        states[lane] = barrier.phase << _PHASE_SHIFT | barrier.pending
                    if expects:
                        barrier.expect_tx(value)
                    count = 1 if expects else value
                    barrier.expected -= count * drops
                    joins_others, last_phase = barrier.phase == last_phase, barrier.phase
                    barrier.arrive(count, joins_others)
            if must_not_complete and barrier.phase != phase:
                raise UndefinedBehavior(f"a noComplete arrival completes a phase of {barrier.name}")
        if states is not None:
            write(t, states)

    return step


@instruction("mbarrier.pending_count")
def _pending_count(op: Op) -> Step:
    return elementwise(op, lambda state: state.astype(np.uint32), "u32", op.choice("b64"))


def _incomplete_phases(op: Op) -> Callable[[Threads], list[tuple[MBarrier, Mask]]]:
    """Gives the threads that ask for a phase which has not completed, by their mbarrier."""
    by_parity, blocks = op.flag("parity"), op.name.endswith("try_wait")
    targets = _targets(op, op.operands[1], Immediate(0))
    asked = reader(op.operands[2], "u32" if by_parity else "u64")
    bit = 1 if by_parity else 1 << _PHASE_SHIFT
    asking_for_odd = recalled(op.operands[2:3], lambda t: mask_of(asked(t) & bit != 0).bits)

    def find(t: Threads) -> list[tuple[MBarrier, Mask]]:
        odd, found = asking_for_odd(t), []
        for rank, offset, mask, _, _ in targets(t):
            barrier = mbarrier_in(t.block.cluster.blocks[rank], offset)
            early = mask_from_bits(mask.bits & (odd if barrier.phase % 2 else ~odd))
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
