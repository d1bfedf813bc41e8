"""`cvt` between integers and floats of 16 bits or more, and `cvt.pack`."""

import numpy as np

from mosaic_sim.ops.decoding import Op, Step, elementwise, instruction
from mosaic_sim.ops.scalar import rounding
from mosaic_sim.ops.scalar.exact import correctly_rounded, odd_sum
from mosaic_sim.ops.scalar.overloads import INTEGERS, Function, chain
from mosaic_sim.ops.scalar.pair_conversions import convert_pair
from mosaic_sim.ptx.types import DTYPES, FLOATS, Array, bits_of

_INTEGERS = ("u8", "s8", *INTEGERS)
_INTEGER_MODES = {f"{mode}i": rounding.TO_INTEGER[mode] for mode in rounding.MODES}


@instruction("cvt")
def _convert(op: Op) -> Step:
    result, source = op.type(), op.type()
    if result.endswith("x2"):
        return convert_pair(op, result, source)
    if result not in (*_INTEGERS, *FLOATS, "tf32") or source not in (*_INTEGERS, *FLOATS):
        raise op.unsupported()
    flushes = op.flag("ftz")
    before = [rounding.flusher("f32")] if flushes and source == "f32" else []
    after = [rounding.flusher("f32")] if flushes and result == "f32" else []
    if result in _INTEGERS:
        convert = _float_to_integer if source in FLOATS else _integer_to_integer
    else:
        convert = _float_to_float if source in FLOATS else _integer_to_float
        after += [rounding.saturate] if op.flag("sat") else []
    return elementwise(op, chain(*before, convert(op, result, source), *after), result, source)


def _integer_to_integer(op: Op, result: str, source: str) -> Function:
    dtype = DTYPES[result]
    if not op.flag("sat"):
        return lambda a: a.astype(dtype)
    to, of = np.iinfo(dtype), np.iinfo(DTYPES[source])
    lowest, highest = max(to.min, of.min), min(to.max, of.max)
    return lambda a: a.clip(lowest, highest).astype(dtype)


def _float_to_integer(op: Op, result: str, source: str) -> Function:
    op.ignore("sat")  # It always saturates.
    to_integer, dtype = _INTEGER_MODES[op.choice(*_INTEGER_MODES)], DTYPES[result]
    limits = np.iinfo(dtype)
    top_bit = limits.min or limits.max // 2 + 1
    of_nan = dtype.type(top_bit if source == "f64" or limits.bits == 64 else 0)

    def convert(a: Array) -> Array:
        whole = to_integer(a.astype(np.float64))
        # The largest integer of 64 bits is no f64, so clipping would not reach it.
        inside = np.maximum(whole, limits.min).astype(dtype)
        clamped = np.where(whole >= float(limits.max), dtype.type(limits.max), inside)
        return np.where(np.isnan(whole), of_nan, clamped)

    return convert


def _integer_to_float(op: Op, result: str, source: str) -> Function:
    mode, dtype = op.choice(*rounding.MODES), DTYPES[result]
    if mode == "rn" and result in ("f32", "f64"):
        return lambda a: a.astype(dtype)
    if bits_of(source) < 64:
        return chain(lambda a: a.astype(np.float64), rounding.rounder(result, mode))
    if result == "f64":
        add = correctly_rounded("add", result, mode)
    else:
        add = chain(odd_sum, rounding.rounder(result, mode))
    return lambda a: add((a >> 32 << 32).astype(np.float64), (a & 0xFFFFFFFF).astype(np.float64))


def _float_to_float(op: Op, result: str, source: str) -> Function:
    if mode := op.option(*_INTEGER_MODES):
        return chain(_INTEGER_MODES[mode], rounding.rounder(result, "rn"))
    stages = [rounding.rectify] if op.flag("relu") else []
    stages += [rounding.finite_clamp(result)] if op.flag("satfinite") else []
    return chain(*stages, rounding.rounder(result, op.option(*rounding.MODES, "rna") or "rn"))


@instruction("cvt.pack.sat")
def _pack(op: Op) -> Step:
    if not (narrow := op.match("([us])(2|4|8|16)")):
        raise op.unsupported()
    bits, source = int(narrow[2]), op.choice("s32")
    lowest = -(2 ** (bits - 1)) if narrow[1] == "s" else 0
    field = 2**bits - 1

    def pair(a: Array, b: Array) -> Array:
        high, low = (value.clip(lowest, lowest + field) & field for value in (a, b))
        return high << bits | low

    if bits == 16:
        return elementwise(op, pair, "b32", source, source)
    op.choice("b32")
    return elementwise(op, lambda a, b, c: c << 2 * bits | pair(a, b), "b32", *[source] * 3)
