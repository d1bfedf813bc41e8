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
MOST, _MOST_CASES = 4096, 64


def outcomes(
    kernel: Kernel,
    formula: Formula,
    thread: int | None = None,
    given: Mapping[Formula, Outcomes] | None = None,
    cases: int = 1,
) -> Outcomes:
    """It may hold too many, but never too few. `given` narrows some parts."""
    found = dict(given or {})
    for part in formulas.parts_of([formula]):
        if part in found:
            continue
        if part.operands:
            found[part] = numbers = _of_op(kernel, part, [found[each] for each in part.operands])
            # Python's `%` mends a negative remainder, which only each case by itself can show.
            is_signed = part.name == "arith.remsi" and numbers and min(numbers) < 0
            if is_signed and numbers and (cases := cases * len(numbers)) <= _MOST_CASES:
                each = (
                    outcomes(kernel, formula, thread, found | {part: {n}}, cases) for n in numbers
                )
                return _union(list(each))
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


def _union(options: list[Outcomes]) -> Outcomes:
    return None if None in options else {number for each in options for number in each or ()}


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
        return _union([choices[side] for side in sides])
    if part.width == 1 and part.name in ("arith.andi", "arith.ori"):
        operands = [{0, -1} if each is None else each for each in operands]
    known = [each for each in operands if each is not None]
    if len(known) < len(operands) or math.prod(map(len, known)) > MOST:
        return _of_any_operand(kernel, part, operands[-1])
    results = {formulas.computed(part, list(each)) for each in itertools.product(*known)}
    return None if None in results else {each for each in results if each is not None}


def _of_any_operand(kernel: Kernel, part: Formula, lasts: Outcomes) -> Outcomes:
    """From the outcomes of its last operand alone."""
    if part.width == 1:
        return {0, -1}
    if not lasts or len(lasts) > 1 or not 0 < (last := min(lasts)) < MOST:
        return None
    if part.name == "arith.remsi" and part.op:
        # The remainders that `formulas` makes up are those of counters.
        is_own = part.op.name == part.name
        is_signed = is_own and not facts_of(part.op.operands[0], kernel).is_not_negative
        return range(1 - last if is_signed else 0, last)
    ends = {"arith.remui": last, "arith.andi": last + 1}
    return range(ends[part.name]) if part.name in ends else None
