"""Runs one PTX instruction on arrays, and works out in fractions what floats it should give."""

import itertools
import math
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import snippets
from support.case import BLACKWELL, Case

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ("rn", "rz", "rm", "rp")
_REGISTERS = {1: "%b", 2: "%h", 4: "%r", 8: "%d"}


def dtype_of(type_):
    integer = f"{'int' if type_[0] == 's' else 'uint'}{type_[1:]}"
    return np.dtype(FLOATS.get(type_, integer))


def evaluate(code, dtype, *sources, pack=1):
    """`code` is an opcode, or statements in which {0} is the result and {1} the first source.

    `pack` elements of an array share a register. A boolean array goes in a predicate.
    """
    count = len(sources[0])
    arrays = [np.zeros(count, dtype), *sources]
    arrays = [np.resize(array, (-(-count // (128 * pack)) * 128, pack)) for array in arrays]
    before = ["mov.u32 %r20, %ctaid.x; mad.lo.u32 %r20, %r20, 128, %thread;"]
    names, after = [], ""
    for i, array in enumerate(arrays):
        size, is_flag = array.itemsize * pack, array.dtype == bool
        register = f"%r{i}" if is_flag else f"{_REGISTERS[size]}{i}"
        names.append(f"%p{i}" if is_flag else register)
        before.append(f"mad.wide.u32 %own{i}, %r20, {size}, %arg{i};")
        if i:
            before.append(f"ld.global.b{8 * size} {register}, [%own{i}];")
            before.append(f"setp.ne.u32 %p{i}, {register}, 0;" * is_flag)
        else:
            after = "selp.u32 %r0, 1, 0, %p0;" * is_flag
            after += f"st.global.b{8 * size} [%own0], {register};"
    statements = code.format(*names) if ";" in code else f"{code} {', '.join(names)};"
    body = "\n".join([*before, statements, after])
    return snippets.run(body, *arrays, grid=(len(arrays[0]) // 128, 1, 1))[0].ravel()[:count]


def integer_operands(*types):
    """An array for each type: the combinations of its edge values, and random ones."""
    rng, edges, randoms = np.random.default_rng(0), [], []
    for dtype in map(dtype_of, types):
        limits = np.iinfo(dtype)
        edges.append(
            [0, 1, limits.max, limits.min or 2, limits.max // 2 + 1, -1 & limits.max | limits.min]
        )
        values = rng.integers(limits.min, limits.max, 200, dtype, endpoint=True)
        randoms.append(
            values >> rng.integers(0, limits.bits, 200, dtype) * rng.integers(0, 2, 200, dtype)
        )
    columns = zip(*itertools.product(*edges), strict=True)
    return [np.append(np.array(c, r.dtype), r) for c, r in zip(columns, randoms, strict=True)]


def float_operands(type_, arity):
    """Combinations of special values, random bits, and values of about the same size."""
    dtype, rng = dtype_of(type_), np.random.default_rng(0)
    info = ml_dtypes.finfo(dtype)
    edges = [0.0, -0.0, 1, -1, info.max, -info.smallest_subnormal, np.inf, -np.inf, np.nan]
    columns = np.array(list(itertools.product(edges, repeat=arity)), np.float64).T.astype(dtype)
    patterns = np.frombuffer(rng.bytes(arity * 99 * dtype.itemsize), dtype).reshape(arity, -1)
    similar = (4 * rng.standard_normal((arity, 100))).astype(dtype)
    return list(np.concatenate([columns, patterns, similar], axis=1))


def round_exactly(value, type_, mode):
    """Picks between the two multiples of the last place that lie around a nonzero fraction."""
    info = ml_dtypes.finfo(dtype_of(type_) if isinstance(type_, str) else type_)
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    place = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    grows = mode == ("rp" if value > 0 else "rm")
    size = (round if mode == "rn" else math.ceil if grows else math.floor)(size / place) * place
    if size > float(info.max):
        size = math.inf if grows or mode == "rn" else info.max
    return float(size) if value > 0 else -float(size)


def assert_same_floats(actual, expected):
    """Tells -0 from +0, and no NaN from another."""
    actual, expected = (np.asarray(values).astype(np.float64) for values in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def in_kernel(function, *arrays, arch=BLACKWELL, **params):
    """Simulates a Pallas kernel that stores each of the arrays which `function` returns."""

    def body(*refs):
        results = function(*[ref[...] for ref in refs[: len(arrays)]])
        for ref, result in zip(refs[len(arrays) :], results, strict=True):
            ref[...] = result

    kernel = plgpu.kernel(
        body,
        out_type=jax.eval_shape(function, *arrays),
        compiler_params=plgpu.CompilerParams(**params),
    )
    return Case(kernel, arrays, arch).simulate(*arrays)
