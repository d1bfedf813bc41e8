"""The `mosaic-compare-with-zero` pass: a cast to bool becomes `x != 0`."""

import functools

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.core.capture_record import CAST_TO_BOOL
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import producer
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.replacements import Replacement, replace_all
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.values.cast_to_bool import CLAMPS, RULE, faulty_casts


def _compare(first: ir.Operation, kernel: Kernel) -> Outcome:
    remark = "made the cast to bool a comparison with zero"
    casts = dict.fromkeys((first, *faulty_casts(kernel)))
    return replace_all([Replacement(c, functools.partial(_is_nonzero, c), remark) for c in casts])


def _is_nonzero(cast: ir.Operation) -> ir.Value:
    value = _before_clamping(cast.operands[0])
    zero = emit.splat(value.type, 0)
    if cast.name == "arith.trunci":
        return arith.cmpi(arith.CmpIPredicate.ne, value, zero)
    return arith.cmpf(arith.CmpFPredicate.UNE, value, zero)


def _before_clamping(value: ir.Value) -> ir.Value:
    while (op := producer(value)) and op.name in CLAMPS and CAST_TO_BOOL in op.attributes:
        value = op.operands[0]
    return value


REWRITE = Rewrite("mosaic-compare-with-zero", RULE, _compare, erases_others=True)
