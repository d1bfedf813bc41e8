"""Counts the instructions that a run executes."""

import collections
import dataclasses

from mosaic_sim.machine.masks import mask_from_bits, mask_of
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ops.operands import reader
from mosaic_sim.ptx.syntax import Instruction


@dataclasses.dataclass(frozen=True)
class InstructionCounts:
    """By opcode with its modifiers, once for each warp."""

    issued: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Only where a thread of the warp passed the guard.
    executed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def counted(step: Step, instruction: Instruction, counts: InstructionCounts) -> Step:
    guard = reader(instruction.guard, "pred") if instruction.guard else None

    def run(t: Threads) -> Outcome:
        if (monitor := t.block.device.monitor) and monitor.is_quiet:
            return step(t)  # A further run of the checks.
        present = t.mask.bits
        passing = mask_of(guard(t) & t.mask.array).bits if guard else present
        outcome = step(t)
        # Threads that wait for the rest of their group come to this instruction again.
        for move in outcome if isinstance(outcome, list) else ():
            if move.gathers:
                present &= ~move.mask.bits
        counts.issued[instruction.opcode] += len(mask_from_bits(present).warps)
        counts.executed[instruction.opcode] += len(mask_from_bits(present & passing).warps)
        return outcome

    return run
