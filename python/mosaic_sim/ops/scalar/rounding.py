"""Float formats, and the rounding of exact values to them."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mosaic_sim.ops.scalar.overloads import Function
from mosaic_sim.ptx import elements
from mosaic_sim.ptx.types import DTYPES, FLOATS, Array

SMALL_FLOATS = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Function] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


class Format(NamedTuple):
    dtype: np.dtype[Any]
    fraction_bits: int
    # Of the smallest normal value.
    min_exponent: int
    largest: float


def _format(dtype: Any) -> Format:
    info = ml_dtypes.finfo(dtype)
    return Format(np.dtype(dtype), info.nmant, info.minexp, float(info.max))


FORMATS = {
    **{name: _format(DTYPES[name]) for name in FLOATS},
    "tf32": Format(DTYPES["f32"], 10, -126, (2 - 2**-10) * 2.0**127),
    **{name: _format(elements.DTYPES[name]) for name in SMALL_FLOATS},
}


def rounder(type_: str, mode: str) -> Function:
    """Rounds floats of any type to `type_`, once."""
    dtype, fraction_bits, min_exponent, largest = FORMATS[type_]
    to_integer = TO_INTEGER[mode]
    # Rounding towards zero never overflows to infinity.
    lowest = -largest if mode in ("rz", "rp") else -np.inf
    highest = largest if mode in ("rz", "rm") else np.inf

    def rounded(values: Array) -> Array:
        exact = values.astype(np.float64)
        last_place = np.maximum(np.frexp(exact)[1] - 1, min_exponent) - fraction_bits
        result = np.ldexp(to_integer(np.ldexp(exact, -last_place)), last_place)
        return np.where(np.isinf(exact), exact, result.clip(lowest, highest)).astype(dtype)

    if mode != "rn" or type_ == "tf32":
        return rounded
    if type_ in ("f16", "f32", "f64"):
        return lambda values: values.astype(dtype)
    # ml_dtypes converts by way of f32, which would round an f64 twice.
    return lambda values: rounded(values) if values.itemsize == 8 else values.astype(dtype)


def flusher(type_: str) -> Function:
    """Turns subnormals into zeros of the same sign."""
    smallest = np.array(2.0 ** FORMATS[type_].min_exponent, FORMATS[type_].dtype)
    return lambda values: values * (np.abs(values) >= smallest)


def flushing(function: Function, type_: str) -> Function:
    """Flushes the sources and the result."""
    flush = flusher(type_)
    return lambda *sources: flush(function(*map(flush, sources)))


def finite_clamp(type_: str) -> Function:
    """Brings f32 or f64 values within the finite range of `type_`, and keeps NaN."""
    largest = FORMATS[type_].largest
    return lambda values: np.minimum(np.maximum(values, -largest), largest)


def saturate(values: Array) -> Array:
    """Clamps to [0, 1], where NaN gives +0."""
    zero, one = values.dtype.type(0), values.dtype.type(1)
    return np.where(values > zero, np.minimum(values, one), zero)


def rectify(values: Array) -> Array:
    """Clamps what is negative to +0, and keeps NaN."""
    zero = values.dtype.type(0)
    return np.where(values <= zero, zero, values)
