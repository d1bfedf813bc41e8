"""Integer arithmetic."""

import numpy as np

from mosaic_sim.ops.decoding import Op, Step, elementwise, instruction
from mosaic_sim.ops.scalar.overloads import INTEGERS, PACKED_INTEGERS, Function, each_element
from mosaic_sim.ptx.types import DTYPES, Array, bits_of


@instruction("add", "sub", floats=False)
def _add(op: Op) -> Step:
    combine = np.add if op.name == "add" else np.subtract
    if op.flag("sat"):
        return each_element(op, saturating(combine), op.choice("s32"), 2)
    return each_element(op, combine, op.choice(*INTEGERS, *PACKED_INTEGERS), 2)


@instruction("mul", "mad", floats=False)
@instruction("mul24", "mad24")
def _multiply(op: Op) -> Step:
    product, result, type_ = _product_of_24_bits(op) if "24" in op.name else _product(op)
    if op.name.startswith("mul"):
        return elementwise(op, product, result, type_, type_)
    add = saturating(np.add) if type_ == result == "s32" and op.flag("sat") else np.add
    return elementwise(op, lambda a, b, c: add(product(a, b), c), result, type_, type_, result)


def _product(op: Op) -> tuple[Function, str, str]:
    """How to multiply, the type of the result, and that of the factors."""
    part = op.choice("lo", "hi", "wide")
    if part != "wide":
        type_ = op.choice(*INTEGERS)
        return np.multiply if part == "lo" else high_product, type_, type_
    type_ = op.choice("u16", "u32", "s16", "s32")
    result = f"{type_[0]}{2 * bits_of(type_)}"
    wide = DTYPES[result]
    return lambda a, b: a.astype(wide) * b, result, type_


def high_product(a: Array, b: Array) -> Array:
    # NumPy has no 128-bit integers, so 64-bit factors become Python's.
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _product_of_24_bits(op: Op) -> tuple[Function, str, str]:
    shift, type_ = 16 if op.choice("lo", "hi") == "hi" else 0, op.choice("u32", "s32")

    def product(a: Array, b: Array) -> Array:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(a.dtype)

    return product, type_, type_


@instruction("clmad")
def _carryless_multiply_add(op: Op) -> Step:
    """LLVM emits it for a loop that computes a CRC bit by bit."""
    is_high, places = op.choice("lo", "hi") == "hi", np.arange(64, dtype=np.uint64)[:, None]

    def function(a: Array, b: Array, c: Array) -> Array:
        rows = a >> 64 - places if is_high else a << places
        return np.bitwise_xor.reduce(rows * (b >> places & 1)) ^ c

    return each_element(op, function, op.choice("u64"), 3)


@instruction("div", floats=False)
@instruction("rem")
def _divide(op: Op) -> Step:
    """Division by zero gives an unspecified value, which a kernel may discard: here, poison."""
    function = np.fmod if op.name == "rem" else lambda a, b: (a - np.fmod(a, b)) // b
    type_ = op.choice(*INTEGERS)
    poison = ~np.zeros((), DTYPES[type_])
    return each_element(op, lambda a, b: np.where(b, function(a, b), poison), type_, 2)


@instruction("abs", "neg", floats=False)
def _change_sign(op: Op) -> Step:
    function = np.absolute if op.name == "abs" else np.negative
    return each_element(op, function, op.choice("s16", "s32", "s64", "s8x4"), 1)


@instruction("min", "max", floats=False)
def _extremum(op: Op) -> Step:
    pick = np.minimum if op.name == "min" else np.maximum
    if op.flag("relu"):
        type_ = op.choice("s32", "s16x2")
        return each_element(op, lambda a, b: np.maximum(pick(a, b), 0), type_, 2)
    return each_element(op, pick, op.choice(*INTEGERS, *PACKED_INTEGERS), 2)


@instruction("sad")
def _add_absolute_difference(op: Op) -> Step:
    type_ = op.choice(*INTEGERS)
    return each_element(op, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, type_, 3)


@instruction("dp4a", "dp2a")
def _dot_product(op: Op) -> Step:
    terms = 4 if op.name == "dp4a" else 2
    first = 2 if terms == 2 and op.choice("lo", "hi") == "hi" else 0
    a_element = DTYPES[f"{op.choice('u32', 's32')[0]}{32 // terms}"]
    b_element = DTYPES[f"{op.choice('u32', 's32')[0]}8"]

    def accumulate(a: Array, b: Array, c: Array) -> Array:
        left = a.view(a_element).reshape(-1, terms).astype(np.int32)
        right = b.view(b_element).reshape(-1, 4)[:, first : first + terms]
        return (left * right).sum(axis=1, dtype=np.int32) + c

    return each_element(op, accumulate, "s32", 3)


def saturating(combine: Function) -> Function:
    limits = np.iinfo(np.int32)
    return lambda a, b: combine(a.astype(np.int64), b).clip(limits.min, limits.max).astype(np.int32)
