"""The set of all numbers that a formula may give, for one thread."""

import itertools
import math
from collections.abc import Collection, Mapping

from jaxlib.mlir import ir

from mosaic_passes.analysis import formulas
from mosaic_passes.analysis.formulas import BLOCK, CONSTANT, STEP, THREAD, Formula
from mosaic_passes.analysis.integers import facts_of
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import constant_value
from mosaic_passes.ir.vectors import FOR_BOUNDS

# None stands for any number. A true boolean is -1 or 1.
Outcomes = Collection[int] | None
MOST = 4096


def outcomes(
    kernel: Kernel,
    formula: Formula,
    thread: int | None = None,
    given: Mapping[Formula, Outcomes] | None = None,
) -> Outcomes:
    """It may hold too many, but never too few. `given` narrows variables."""
    found = dict(given or {})
    for part in formulas.parts_of([formula]):
        if part in found:
            continue
        if part.operands:
            found[part] = _of_op(kernel, part, [found[each] for each in part.operands])
        elif part.name == THREAD and part.number == 0 and thread is not None:
            found[part] = {thread}
        else:
            found[part] = _of_leaf(part)
    return found[formula]


def may_run(kernel: Kernel, op: ir.Operation, thread: int) -> bool:
    """Whether no branch around `op` keeps that thread from it."""
    guards = (g for g in formulas.formulas_of(kernel).guards(op) if not g.is_loop)
    conditions = (outcomes(kernel, guard.condition, thread) for guard in guards)
    return all(each is None or any(each) for each in conditions)


def steps_of(loop: ir.Operation) -> range | None:
    """Counted from 0, if its bounds are constants."""
    start, end, stride = (constant_value(loop.operands[n]) for n in range(FOR_BOUNDS))
    if start is None or end is None or not stride:
        return None
    return range(len(range(start, end, stride)))


def _of_leaf(part: Formula) -> Outcomes:
    if part.name == CONSTANT:
        return {part.number}
    if part.name == STEP and part.op:
        return steps_of(part.op)
    return range(part.bound + 1) if part.name in (BLOCK, THREAD) else None


def _of_op(kernel: Kernel, part: Formula, operands: list[Outcomes]) -> Outcomes:
    if part.name == "arith.select":
        condition, *choices = operands
        sides = {0, 1} if condition is None else {int(not each) for each in condition}
        taken = [choices[side] for side in sides]
        return None if None in taken else {number for each in taken for number in each or ()}
    if part.width == 1 and part.name in ("arith.andi", "arith.ori"):
        operands = [{0, -1} if each is None else each for each in operands]
    known = [each for each in operands if each is not None]
    if len(known) < len(operands) or math.prod(map(len, known)) > MOST:
        return _of_any_operand(kernel, part)
    results = {formulas.computed(part, list(each)) for each in itertools.product(*known)}
    return None if None in results else {each for each in results if each is not None}


def _of_any_operand(kernel: Kernel, part: Formula) -> Outcomes:
    if part.width == 1:
        return {0, -1}
    last = part.operands[-1]
    if last.name != CONSTANT or not 0 < last.number < MOST:
        return None
    if part.name == "arith.remsi" and part.op:
        # The remainders that `formulas` makes up are those of counters.
        is_own = part.op.name == part.name
        is_signed = is_own and not facts_of(part.op.operands[0], kernel).is_not_negative
        return range(1 - last.number if is_signed else 0, last.number)
    ends = {"arith.remui": last.number, "arith.andi": last.number + 1}
    return range(ends[part.name]) if part.name in ends else None
