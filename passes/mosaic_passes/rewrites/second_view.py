"""Gives an MMA whose two operands are one view a second name for it."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.product import RHS
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.batches import one_by_one
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.mma import same_operand

# Any tile divides it.
_MULTIPLE = 256


def _rename(op: ir.Operation, kernel: Kernel) -> Outcome:
    """The canonicalizer drops a slice of everything, unless it cannot tell where that starts."""
    view = op.operands[RHS]
    with ir.InsertionPoint(op):
        zero = mosaic_gpu.assume_multiple(emit.i32(0), _MULTIPLE)
        start = arith.index_cast(ir.IndexType.get(), zero)
        op.operands[RHS] = emit.subview(view, [start, 0], view.type.shape)
    return Outcome("gave the RHS a view of its own, of the same bytes")


REWRITE = Rewrite("mosaic-fit-mma", same_operand.RULE, one_by_one(_rename))
