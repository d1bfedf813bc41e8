"""The `mosaic-compare-with-zero` pass: a cast to bool becomes `x != 0`."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.core.capture_record import CAST_TO_BOOL
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import position, producer
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.values.cast_to_bool import CLAMPS, RULE, faulty_casts


def _compare(op: ir.Operation, kernel: Kernel) -> Outcome:
    for cast in [each for each in faulty_casts(kernel) if position(each) == position(op)]:
        value = _before_clamping(cast.operands[0])
        with ir.InsertionPoint(cast):
            zero = emit.splat(value.type, 0)
            if cast.name == "arith.trunci":
                is_nonzero = arith.cmpi(arith.CmpIPredicate.ne, value, zero)
            else:
                is_nonzero = arith.cmpf(arith.CmpFPredicate.UNE, value, zero)
        cast.result.replace_all_uses_with(is_nonzero)
        cast.erase()
    return Outcome("made the cast to bool a comparison with zero")


def _before_clamping(value: ir.Value) -> ir.Value:
    while (op := producer(value)) and op.name in CLAMPS and CAST_TO_BOOL in op.attributes:
        value = op.operands[0]
    return value


REWRITE = Rewrite("mosaic-compare-with-zero", RULE, _compare)
