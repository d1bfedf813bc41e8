"""What is known of an MMA's `accumulate` flag."""

from typing import Literal

from jaxlib.mlir import ir

from mosaic_passes.analysis import formulas
from mosaic_passes.analysis.formulas import CONSTANT, STEP, Formula
from mosaic_passes.analysis.outcomes import outcomes, steps_of
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import integer_attribute

ACCUMULATE_OPERAND = 3
# "later" is in all steps of the loop around the MMA but the first.
Accumulates = Literal["always", "never", "later", "unknown"]

# The predicates of `cmpi` for "not equal", and for the order of signed numbers.
_TURNING = range(1, 6)
_AFFINE = (CONSTANT, STEP, "arith.addi", "arith.subi", "arith.muli", "arith.index_cast")


def accumulates(kernel: Kernel, mma: ir.Operation) -> Accumulates:
    flag = formulas.formulas_of(kernel).of(mma.operands[ACCUMULATE_OPERAND])

    def truths(given: dict[Formula, range]) -> set[bool]:
        found = outcomes(kernel, flag, given=given)
        return {False, True} if found is None else set(map(bool, found))

    if len(overall := truths({})) < 2:
        return "never" if overall == {False} else "always"
    step = next(
        (p for p in formulas.parts_of([flag]) if p.name == STEP and p.op == mma.parent), None
    )
    if not (step and step.op) or truths({step: range(1)}) != {False}:
        return "unknown"
    steps = range(2) if _turns_once(flag, step) else steps_of(step.op)
    return "later" if steps and False not in truths({step: steps[1:]}) else "unknown"


def _turns_once(flag: Formula, step: Formula) -> bool:
    """Whether it stays true, if it is false in the first step and true in the second."""
    if flag.name != "arith.cmpi" or not flag.op:
        return False
    parts = formulas.parts_of(flag.operands)
    products = (part.operands for part in parts if part.name == "arith.muli")
    return (
        integer_attribute(flag.op, "predicate") in _TURNING
        and all(part.name in _AFFINE for part in parts)
        and not any(all(step in formulas.parts_of([x]) for x in factors) for factors in products)
    )
