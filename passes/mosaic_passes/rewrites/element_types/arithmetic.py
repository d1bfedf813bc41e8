"""Computes on narrow elements in wider ones, and narrows the result at once.

So integers wrap, and floats round and overflow, after each op, as they do in XLA.
"""

import functools
import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as math_dialect

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import element_bits, integer_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.replacements import Replacement, replace_all
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rewrites.element_types.bits import (
    bitcast,
    bits_of,
    disguised,
    float_that_fills,
    like,
)
from mosaic_passes.rules.values.narrow_arithmetic import (
    NARROWED,
    RULE,
    SELECT,
    SIGNED,
    narrow_element,
)

_SIGNED_PREDICATES = [arith.CmpIPredicate[name] for name in ("slt", "sle", "sgt", "sge")]
# A cast saturates instead. For each type: the comparison that tells an overflow, its limit, and
# what then turns the bits of the largest number into those of NaN or infinity.
_OVERFLOWS = {
    "f8E4M3FN": (arith.CmpFPredicate.OGT, 464.0, 0x7E ^ 0x7F),
    "f8E5M2": (arith.CmpFPredicate.OGE, 61440.0, 0x7B ^ 0x7C),
}


def _widen(first: ir.Operation, kernel: Kernel) -> Outcome:
    ops = dict.fromkeys((first, *RULE.candidates(kernel)))
    return replace_all(list(map(_replacement, ops)))


def _replacement(op: ir.Operation) -> Replacement:
    if not (element := narrow_element(op)):
        remark = "kept the canonicalizer from narrowing the operands again"
        return Replacement(op, functools.partial(_kept_wide, op), remark)
    remark = f"did the arithmetic on {element} in {'f32' if element in _OVERFLOWS else 'i16'}"
    if op.name == SELECT:
        remark, compute = f"chose between the {element} arrays as i16", _choose
    else:
        compute = _in_f32 if element in _OVERFLOWS else _in_i16
    return Replacement(op, functools.partial(compute, op), remark)


def _again(op: ir.Operation, operands: list[ir.Value]) -> ir.Value:
    """`op` on wider operands."""
    result = emit.clone(op, dict(enumerate(operands))).result
    if not op.name.startswith("arith.cmp"):
        result.set_type(like(result, operands[-1].type.element_type))
    return result


def _kept_wide(op: ir.Operation) -> ir.Value:
    *others, last = op.operands
    return _again(op, [*others, disguised(last)])


def _kind(op: ir.Operation) -> str:
    """Of a reduction, such as "maxsi"."""
    return str(op.attributes.get("kind") or "").rstrip(">").rpartition("<")[2]


def _in_i16(op: ir.Operation) -> ir.Value:
    is_signed = op.name in SIGNED or _kind(op).endswith("si")
    is_signed |= (
        op.name == "arith.cmpi" and integer_attribute(op, "predicate") in _SIGNED_PREDICATES
    )
    extend = arith.extsi if is_signed else arith.extui
    *others, last = (extend(like(value, emit.integer(16)), value) for value in op.operands)
    wide = _again(op, [*others, disguised(last) if op.name in NARROWED else last])
    return wide if wide.type == op.result.type else arith.trunci(op.result.type, wide)


def _choose(op: ir.Operation) -> ir.Value:
    condition, *options = op.operands
    bits = like(op.result, emit.integer(element_bits(op.result.type)))
    first, second = (arith.extui(like(x, emit.integer(16)), bits_of(x)) for x in options)
    chosen = arith.select(condition, first, disguised(second))
    return bitcast(arith.trunci(bits, chosen), op.result.type)


def _in_f32(op: ir.Operation) -> ir.Value:
    f32 = ir.F32Type.get()
    operands = [arith.extf(like(value, f32), value) for value in op.operands]
    if _kind(op).startswith(("max", "min")) and math.isnan(float_that_fills(op.operands[1]) or 0):
        # Pallas starts from an infinity, which f8E4M3FN has turned into NaN.
        start = -math.inf if _kind(op).startswith("max") else math.inf
        operands[1] = emit.splat(operands[1].type, start)
    if op.name in NARROWED:
        operands[1] = disguised(operands[1])
    wide = _again(op, operands)
    return wide if wide.type == op.result.type else _narrowed(wide, op.result.type)


def _narrowed(wide: ir.Value, type_: ir.VectorType) -> ir.Value:
    predicate, limit, step = _OVERFLOWS[str(type_.element_type)]
    overflows = arith.cmpf(predicate, math_dialect.absf(wide), emit.splat(wide.type, limit))
    i16, bits = like(wide, emit.integer(16)), like(wide, emit.integer(8))
    change = arith.trunci(bits, arith.select(overflows, emit.splat(i16, step), emit.splat(i16, 0)))
    saturated = arith.bitcast(bits, arith.truncf(type_, wide))
    return arith.bitcast(type_, arith.xori(saturated, change))


REWRITE = Rewrite("mosaic-widen-arithmetic", RULE, _widen, erases_others=True)
