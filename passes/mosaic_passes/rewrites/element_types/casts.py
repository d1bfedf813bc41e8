"""Makes a cast that JAX lacks by way of f32, which holds every narrow float exactly."""

import functools

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.hardware.mma_limits import FP4
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import element_bits, producer
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.replacements import Replacement, replace_all
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rewrites.element_types.bits import bits_of, disguised, float_that_fills, like
from mosaic_passes.rules.values.narrow_cast import (
    FROM_INTEGERS,
    RULE,
    SCALE,
    TO_INTEGERS,
    element_of,
    is_missing,
)

# Bit patterns of f32, and where its exponent begins.
_HALF, _NAN, _LEAST_SCALE, _EXPONENT = 0x3F000000, 0x7FC00000, 0x00400000, 23


def _cast_in_steps(first: ir.Operation, kernel: Kernel) -> Outcome:
    ops = dict.fromkeys((first, *RULE.candidates(kernel)))
    return replace_all([_replacement(op, kernel) for op in ops])


def _replacement(op: ir.Operation, kernel: Kernel) -> Replacement:
    if not is_missing(op, kernel):
        return Replacement(op, functools.partial(_kept_apart, op), "kept the two casts apart")
    remark = f"cast from {element_of(op.operands[0])} to {element_of(op.result)} by way of f32"
    return Replacement(op, functools.partial(_through_f32, op), remark)


def _kept_apart(op: ir.Operation) -> ir.Value:
    return emit.clone(op, {0: disguised(op.operands[0])}).result


def _through_f32(op: ir.Operation) -> ir.Value:
    if op.name in TO_INTEGERS:
        return _to_integers(op)
    wide = emit.clone(op, {}).result if op.name in FROM_INTEGERS else _in_f32(op.operands[0])
    wide.set_type(like(wide, ir.F32Type.get()))
    if wide.type == op.result.type:
        return wide
    resize = arith.truncf if element_bits(op.result.type) < 32 else arith.extf
    return resize(op.result.type, disguised(wide))


def _to_integers(op: ir.Operation) -> ir.Value:
    """It saturates, as in XLA. Pallas clamps for that too, but to bounds that may be NaN."""
    bits, value = element_bits(op.result.type), op.operands[0]
    least = -(1 << bits - 1) if op.name == "arith.fptosi" else 0
    most = least + (1 << bits) - 1
    value = _unclamped(_unclamped(value, "arith.maximumf", least, -1), "arith.minimumf", most, 1)
    wide = _in_f32(value)
    wide = arith.minimumf(wide, emit.splat(wide.type, most))
    return emit.clone(op, {0: arith.maximumf(wide, emit.splat(wide.type, least))}).result


def _unclamped(value: ir.Value, clamp: str, limit: int, side: int) -> ir.Value:
    """Looks through a `clamp` that is no tighter than `limit`."""
    if not (op := producer(value)) or op.name != clamp:
        return value
    bound = float_that_fills(op.operands[1])
    return value if bound is None or side * bound < side * limit else op.operands[0]


def _in_f32(value: ir.Value) -> ir.Value:
    type_ = like(value, ir.F32Type.get())
    if (decode := _DECODERS.get(element_of(value))) is None:
        return arith.extf(type_, value)
    return arith.bitcast(type_, decode(arith.extui(like(value, emit.integer(32)), bits_of(value))))


def _of_fp4(code: ir.Value) -> ir.Value:
    """From 1.0 up, each code is half a binade after the last. Below that lie 0 and 0.5."""
    number = functools.partial(emit.splat, code.type)
    size, sign = arith.andi(code, number(7)), arith.andi(code, number(8))
    normal = arith.addi(arith.shli(size, number(_EXPONENT - 1)), number(_HALF))
    small = arith.muli(size, number(_HALF))
    magnitude = arith.select(emit.Index(size).is_below(2), small, normal)
    return arith.ori(magnitude, arith.shli(sign, number(28)))


def _of_scale(code: ir.Value) -> ir.Value:
    number = functools.partial(emit.splat, code.type)
    power = arith.maxui(arith.shli(code, number(_EXPONENT)), number(_LEAST_SCALE))
    return arith.select(emit.Index(code).is_below(255), power, number(_NAN))


_DECODERS = {FP4: _of_fp4, SCALE: _of_scale}
REWRITE = Rewrite("mosaic-widen-arithmetic", RULE, _cast_in_steps, erases_others=True)
