"""Multiplies types that are too wide for the tensor cores, as sums of narrower parts."""

import itertools
import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as math_dialect

from mosaic_passes.analysis import signs
from mosaic_passes.core.capture_record import BF16_PRODUCTS
from mosaic_passes.ir import dots
from mosaic_passes.ir.ops import attribute_value, element_bits
from mosaic_passes.ir.vectors import with_element
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.dots.products import Products
from mosaic_passes.rewrites.retarget.dots.sources import untransposed

# Which parts of the operands are multiplied. Small products come first, and an RHS is staged once.
BF16_PAIRS = {
    count: [(i, j) for j, i in itertools.product((2, 1, 0), repeat=2) if i + j <= most]
    for count, most in ((3, 1), (6, 2), (9, 4))
}
_SUM_BYTES = 4


def multiply(
    lhs: ir.Value, rhs: ir.Value, op: ir.Operation, products: Products
) -> tuple[ir.Value, str]:
    """Emits the product as the `vector.contract` asks. Also says how, if that needs saying."""
    element, unsigned = lhs.type.element_type, signs.unsigned_operands(op)
    if isinstance(element, ir.IntegerType) and element.width > 8:
        return _in_bytes(lhs, rhs, unsigned, products)
    if not isinstance(element, ir.F32Type):
        return products.emit(lhs, rhs, unsigned=unsigned), ""
    if count := attribute_value(op, BF16_PRODUCTS):
        how = f"for its precision, it takes {count} products of bf16 parts"
        return _in_bf16(lhs, rhs, BF16_PAIRS[count], products), how
    how = "its precision is TF32's, with 10 bits of fraction, unless you pass precision='highest'"
    return products.emit(lhs, rhs), how


def _in_bf16(
    lhs: ir.Value, rhs: ir.Value, pairs: list[tuple[int, int]], products: Products
) -> ir.Value:
    left, right, rest = _bf16_parts(lhs), _bf16_parts(rhs), None
    for i, j in pairs[:-1]:
        rest = products.emit(left[i], right[j], rest)
    assert rest is not None
    # An infinite operand leaves NaN in the lower parts, and the first parts give the result alone.
    infinity, zeros = (emit.splat(rest.type, number) for number in (math.inf, 0))
    is_finite = arith.cmpf(arith.CmpFPredicate.OLT, math_dialect.absf(rest), infinity)
    return products.emit(left[0], right[0], arith.select(is_finite, rest, zeros))


def _bf16_parts(matrix: ir.Value) -> list[ir.Value]:
    """The first is truncated, since rounding could make it infinite."""
    value, order = untransposed(matrix)
    narrow, words = (with_element(value, t) for t in (ir.BF16Type.get(), emit.integer(32)))
    top = arith.andi(arith.bitcast(words, value), emit.splat(words, -(1 << 16)))
    is_nan = arith.cmpf(arith.CmpFPredicate.UNE, value, value)
    first = arith.select(is_nan, value, arith.bitcast(value.type, top))
    rest = arith.subf(value, first)
    second = arith.truncf(narrow, rest)
    third = arith.truncf(narrow, arith.subf(rest, arith.extf(value.type, second)))
    return [dots.transpose(part, order) for part in (arith.truncf(narrow, first), second, third)]


def _in_bytes(
    lhs: ir.Value, rhs: ir.Value, unsigned: tuple[bool, bool], products: Products
) -> tuple[ir.Value, str]:
    """Only the top byte has a sign. Products that would be shifted out of the sum are left out."""
    left, right = _bytes(lhs), _bytes(rhs)
    top, total, count = len(left) - 1, None, 0
    for place in reversed(range(min(2 * top + 1, _SUM_BYTES))):
        total = None if total is None else arith.muli(total, emit.splat(total.type, 256))
        for i in range(max(place - top, 0), min(place, top) + 1):
            marks = unsigned[0] or i < top, unsigned[1] or place - i < top
            total, count = products.emit(left[i], right[place - i], total, marks), count + 1
    assert total is not None
    return total, f"its integers take {count} products of bytes"


def _bytes(matrix: ir.Value) -> list[ir.Value]:
    value, order = untransposed(matrix)
    shifts = range(8, element_bits(value.type), 8)
    shifted = [value, *(arith.shrui(value, emit.splat(value.type, bits)) for bits in shifts)]
    narrow = with_element(value, emit.integer(8))
    return [dots.transpose(arith.trunci(narrow, each), order) for each in shifted]
