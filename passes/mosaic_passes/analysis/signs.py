"""The signs that Pallas knew of an op's integers, and that JAX's lowering of the op loses.

Lane semantics has no dialect ops. There, the inline PTX itself carries the marks.
"""

from jaxlib.mlir import ir

from mosaic_passes.core.capture_record import KEEP_SIGN, SIGNED, UNSIGNED_OPERANDS
from mosaic_passes.ir.ops import attribute_value


def unsigned_operands(op: ir.Operation) -> tuple[bool, bool]:
    """For an MMA's LHS and RHS."""
    marks = op.attributes.get(UNSIGNED_OPERANDS)
    if not (isinstance(marks, ir.ArrayAttr) and len(marks) == 2):
        return False, False
    lhs, rhs = (isinstance(mark, ir.BoolAttr) and mark.value for mark in marks)
    return lhs, rhs


def is_mended(op: ir.Operation) -> bool:
    return KEEP_SIGN in op.attributes


def is_signed(op: ir.Operation) -> bool | None:
    """None if the op does not say."""
    mark = attribute_value(op, SIGNED)
    return None if mark is None else bool(mark)
