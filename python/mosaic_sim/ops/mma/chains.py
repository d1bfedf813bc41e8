"""The MMAs that make one product, each for a step along K, are computed together at the last.

They follow one another with nothing between them that could tell the difference.
"""

import functools
from collections.abc import Sequence

from mosaic_sim.ops.decoding import decode
from mosaic_sim.ptx.errors import SimulationError
from mosaic_sim.ptx.syntax import Immediate, Instruction, Module, register_slots

# The instructions between two MMAs only work out descriptors, or convert a part of A.
_WIDEST_GAP = 64


def is_continued(module: Module, pc: int) -> bool:
    """Whether the same threads go straight on to a like MMA of the same statement."""
    mma = module.instructions[pc]
    following = module.instructions[pc + 1 : pc + 1 + _WIDEST_GAP]
    gap = next((i for i, each in enumerate(following) if each.opcode == mma.opcode), None)
    if gap is None or _identity(following[gap]) != _identity(mma):
        return False
    between = range(pc + 1, pc + 1 + gap)
    return (
        module.branch_targets.isdisjoint([*between, between.stop])
        and _leave_alone(mma, following[:gap])
        and all(map(functools.partial(_only_computes, module), between))
    )


def _identity(mma: Instruction) -> object:
    """All but where its factors are, and whether it adds to its accumulator."""
    accumulator, *rest = mma.operands
    forms = [each if isinstance(each, Immediate) else type(each) for each in rest]
    return accumulator, forms, mma.guard, mma.site.source_line, mma.site.column


def _leave_alone(mma: Instruction, others: Sequence[Instruction]) -> bool:
    own = {*register_slots([mma.operands[0], *filter(None, [mma.guard])])}
    return all(own.isdisjoint(other.registers()) for other in others)


def _only_computes(module: Module, pc: int) -> bool:
    if "mma" in module.instructions[pc].opcode:
        return False
    try:
        return bool(decode(module, pc).formulas)
    except SimulationError:
        return False
