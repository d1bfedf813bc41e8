"""`cvt` to a pair of floats in one register, the only form for those of 8 bits or fewer."""

import numpy as np

from mosaic_sim.ops.decoding import Op, Step, elementwise
from mosaic_sim.ops.scalar.overloads import Function, chain, element_of
from mosaic_sim.ops.scalar.rounding import SMALL_FLOATS, finite_clamp, rectify, rounder
from mosaic_sim.ptx.elements import BITS, values_of
from mosaic_sim.ptx.types import DTYPES, Array

_HALVES = ("f16", "bf16")
_CODES = np.arange(256, dtype=np.uint8)
_POWERS_OF_TWO = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


def convert_pair(op: Op, result: str, source: str) -> Step:
    """In between, a pair is two neighbours in an array of floats, the low one first."""
    pack = _packer(op, element_of(result))
    if op.flag("relu"):
        pack = chain(rectify, pack)
    if source == "f32":
        return elementwise(op, lambda a, b: pack(_interleave(b, a)), result, source, source)
    unpack = _unpacker(op, source)
    if source == "s2f6x2" and op.flag("scaled::n2::ue8m0"):

        def scaled(pair: Array, scales: Array) -> Array:
            return pack(unpack(pair) * _POWERS_OF_TWO[scales.view(np.uint8)])

        return elementwise(op, scaled, result, source, "ue8m0x2")
    return elementwise(op, chain(unpack, pack), result, source)


def _interleave(low: Array, high: Array) -> Array:
    both = np.empty(2 * len(low), low.dtype)
    both[0::2], both[1::2] = low, high
    return both


def _unpacker(op: Op, type_: str) -> Function:
    element = element_of(type_)
    if element in _HALVES:
        return lambda pairs: pairs.view(DTYPES[element]).astype(np.float32)
    if element in (*SMALL_FLOATS, "ue8m0", "ue5m3"):
        values = values_of(_CODES & (1 << BITS[element]) - 1, element)
    elif element == "s2f6":
        values = _CODES.view(np.int8) / 64
    else:
        raise op.unsupported()
    if element == "e2m1":
        return lambda pairs: values[_interleave(pairs & 15, pairs >> 4)]
    return lambda pairs: values[pairs.view(np.uint8)]


def _packer(op: Op, element: str) -> Function:
    if element == "ue8m0":
        return _exponent_packer(op.choice("rz", "rp") == "rp", op.flag("satfinite"))
    if element not in (*_HALVES, *SMALL_FLOATS):
        raise op.unsupported()
    rounded = rounder(element, op.choice("rn", "rz"))
    if op.flag("satfinite"):
        rounded = chain(finite_clamp(element), rounded)
    if element in _HALVES:
        return lambda values: rounded(values).view(np.uint32)
    # NaN becomes the highest positive code, which is a number in the formats that have no NaN.
    of_nan = np.uint8({"e4m3": 0x7F, "e5m2": 0x7F, "e2m1": 0x7}.get(element, 0x1F))

    def pack(values: Array) -> Array:
        codes = np.where(np.isnan(values), of_nan, rounded(values).view(np.uint8))
        return codes[1::2] << 4 | codes[0::2] if element == "e2m1" else codes.view(np.uint16)

    return pack


def _exponent_packer(rounds_up: bool, stays_finite: bool) -> Function:
    """Rounds magnitudes to powers of two. With no code for zero, the least is 2^-127."""

    def pack(values: Array) -> Array:
        powers, magnitudes = _POWERS_OF_TWO[:-1], np.abs(values)
        if rounds_up:
            codes = powers.searchsorted(magnitudes)
        else:
            codes = np.maximum(powers.searchsorted(magnitudes, "right") - 1, 0)
        is_nan = np.isnan(values) if stays_finite else ~np.isfinite(values)
        codes = np.where(is_nan, 255, np.minimum(codes, 254) if stays_finite else codes)
        return codes.astype(np.uint8).view(np.uint16)

    return pack
