"""Float instructions against exact fractions."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from mosaic_sim.ptx.errors import Unsupported
from support.kernels.elementwise import (
    FLOATS,
    MODES,
    assert_same_floats,
    dtype_of,
    evaluate,
    float_operands,
    round_exactly,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

OPERATIONS = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "fma": (3, lambda a, b, c: a * b + c),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
}


def expected(name, type_, mode, *sources):
    model = OPERATIONS[name][1]

    def one(*row):
        if np.isfinite(row).all() and (name not in ("div", "rcp") or row[-1]):
            if value := model(*map(Fraction, row)):
                return round_exactly(value, type_, mode)
            if mode == "rm" and name in ("add", "sub", "fma"):
                # Only a sum of two positive zeros stays positive.
                last = -row[-1] if name == "sub" else row[-1]
                return -0.0 if last or np.signbit([math.prod(row[:-1]), last]).any() else 0.0
        # With a zero or without a finite result, only the class and sign of each source count.
        return model(*[np.sign(x) if np.isfinite(x) and x else x for x in row])

    return [one(*row) for row in np.array(sources).astype(np.float64).T]


def flushed(values):
    tiny = float(ml_dtypes.finfo(values.dtype).smallest_normal)
    wide = values.astype(np.float64)
    return np.where(np.abs(wide) < tiny, np.copysign(0, wide), wide).astype(values.dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type_", ["f32", "f64"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_rounds_once(name, type_, mode):
    sources = float_operands(type_, OPERATIONS[name][0])
    actual = evaluate(f"{name}.{mode}.{type_}", dtype_of(type_), *sources)
    assert_same_floats(actual, expected(name, type_, mode, *sources))


@pytest.mark.parametrize("type_", ["f16", "bf16", "f16x2", "bf16x2", "f32x2"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "fma"])
def test_halves_and_pairs(name, type_):
    element, pack = type_.removesuffix("x2"), 1 + type_.endswith("x2")
    sources = float_operands(element, OPERATIONS[name][0])
    actual = evaluate(f"{name}.rn.{type_}", dtype_of(element), *sources, pack=pack)
    assert_same_floats(actual, expected(name, element, "rn", *sources))


@pytest.mark.parametrize(
    ("type_", "a", "b", "c"),
    [
        # A product just off half of the last place of c, which is normal and then subnormal.
        ("f32", 2**-12 * (1 + 2**-23), 2**-12 * (1 - 2**-23), 1 + 2**-23),
        ("f32", 2**-75 * (1 + 2**-23), 2**-75 * (1 - 2**-23), 2**-130 + 2**-149),
        # A product halfway between two results, and a c that is lost in f64.
        ("bf16", 1 + 2**-7, 1.5, -(2**-100)),
    ],
)
def test_fma_is_not_rounded_twice(type_, a, b, c):
    sources = [np.array([value], dtype_of(type_)) for value in (a, b, c)]
    [right] = expected("fma", type_, "rn", *sources)
    assert right != round_exactly(a * b + c, type_, "rn")
    assert_same_floats(evaluate(f"fma.rn.{type_}", dtype_of(type_), *sources), [right])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type_", ["f32", "f64"])
def test_square_root(type_, mode):
    [a] = float_operands(type_, 1)
    roots = evaluate(f"sqrt.{mode}.{type_}", a.dtype, a)
    is_plain = np.isfinite(a) & (a > 0) & (mode != "rn")
    assert_same_floats(roots[~is_plain], np.sqrt(a[~is_plain]))
    for square, root in zip(a[is_plain].tolist(), roots[is_plain], strict=True):
        other = np.nextafter(root, a.dtype.type(0 if mode == "rp" else np.inf))
        near, far = (Fraction(float(x)) ** 2 for x in (root, other))
        assert far < square <= near if mode == "rp" else near <= square < far


@pytest.mark.parametrize(("name", "type_"), [("mul", "f32"), ("add", "f16"), ("div", "f32")])
def test_ftz_flushes_sources_and_results(name, type_):
    a, b = float_operands(type_, 2)
    exact = np.array(expected(name, type_, "rn", flushed(a), flushed(b)), a.dtype)
    assert_same_floats(evaluate(f"{name}.rn.ftz.{type_}", a.dtype, a, b), flushed(exact))


def test_clamps():
    a = np.array([-2, 0.25, 3, np.nan, np.inf], np.float16)
    one, zero = np.ones_like(a), np.zeros_like(a)
    assert_same_floats(evaluate("mul.sat.f16", a.dtype, a, one), [0, 0.25, 1, 0, 1])
    rectified = evaluate("fma.rn.relu.f16", a.dtype, a, one, zero)
    assert_same_floats(rectified, [0, 0.25, 3, np.nan, np.inf])


@pytest.mark.parametrize(
    ("name", "half", "mode"), [("add", "f16", "rn"), ("sub", "bf16", "rm"), ("fma", "bf16", "rn")]
)
def test_mixed_precision(name, half, mode):
    arity = OPERATIONS[name][0]
    sources = [*float_operands(half, arity)[:-1], float_operands("f32", arity)[-1]]
    actual = evaluate(f"{name}.{mode}.f32.{half}", np.float32, *sources)
    widened = [source.astype(np.float32) for source in sources]
    assert_same_floats(actual, expected(name, "f32", mode, *widened))


def test_approximate_division_has_a_narrower_range():
    a, b = np.float32([6, 2**127, np.inf]), np.float32([3, -(2**127), 2**127])
    assert_same_floats(evaluate("div.full.f32", a.dtype, a, b), [2, -1, np.inf])
    assert_same_floats(evaluate("div.approx.f32", a.dtype, a, b), [2, -0.0, np.nan])


@pytest.mark.parametrize(
    ("opcode", "cases"),
    [
        ("ex2.approx.f32", {-np.inf: 0, 0.5: 2**0.5, -140: 2**-140, 128: np.inf}),
        ("ex2.approx.ftz.f32", {-140: 0, -126: 2**-126, 2**-140: 1, np.nan: np.nan}),
        ("ex2.approx.ftz.bf16", {-130: 0, 3: 8}),
        ("lg2.approx.f32", {2**-140: -140, 3: math.log2(3), -1: np.nan, 0: -np.inf}),
        ("lg2.approx.ftz.f32", {2**-140: -np.inf, 8: 3}),
        ("sin.approx.f32", {1: math.sin(1), -0.0: -0.0, np.inf: np.nan}),
        ("cos.approx.f32", {1: math.cos(1), 0: 1}),
        ("tanh.approx.f16", {0.5: math.tanh(0.5), -np.inf: -1}),
        ("rsqrt.approx.f32", {2: 0.5**0.5, -0.0: -np.inf, np.inf: 0}),
        ("sqrt.approx.f32", {2: 2**0.5, -1: np.nan}),
        ("rcp.approx.ftz.f32", {3: 1 / 3, 2**127: 0, -(2**-127): -np.inf}),
        ("rcp.approx.ftz.f64", {3 + 2**-30: float.fromhex("0x1.55555p-2")}),
        ("rsqrt.approx.f64", {4: 0.5}),
        ("neg.ftz.f32", {2**-140: -0.0, -3: 3}),
        ("neg.bf16", {0: -0.0, 3: -3}),
        ("abs.f64", {-0.0: 0, -3: 3}),
    ],
)
def test_functions_of_one_value(opcode, cases):
    dtype = dtype_of(opcode.rpartition(".")[2])
    sources, results = np.array(list(cases.items()), np.float64).T.astype(dtype)
    assert_same_floats(evaluate(opcode, dtype, sources), results)


def extremum(pick, row, keeps_nan):
    numbers = [x for x in row if not math.isnan(x)]
    if not numbers or (keeps_nan and len(numbers) < len(row)):
        return math.nan
    return pick(numbers, key=lambda x: (x, math.copysign(1, x)))


@pytest.mark.parametrize("pick", [min, max])
@pytest.mark.parametrize(
    ("form", "arity"),
    [
        *[(type_, 2) for type_ in (*FLOATS, "NaN.f32", "NaN.bf16x2", "xorsign.abs.f32")],
        *[(type_, 3) for type_ in ("f32", "NaN.abs.f32")],
    ],
)
def test_min_and_max(pick, form, arity):
    sources = float_operands(form.split(".")[-1].removesuffix("x2"), arity)
    rows = np.array(sources).astype(np.float64).T
    results = [extremum(pick, abs(row) if "abs" in form else row, "NaN" in form) for row in rows]
    if "xorsign" in form:
        results = results * np.copysign(1, rows).prod(axis=1)
    pack = 1 + form.endswith("x2")
    assert_same_floats(
        evaluate(f"{pick.__name__}.{form}", sources[0].dtype, *sources, pack=pack), results
    )


@pytest.mark.parametrize(
    ("relation", "type_"),
    list(zip(["eq", "ne", "lt", "le", "gt", "ge"], itertools.cycle(FLOATS), strict=False)),
)
def test_ordered_and_unordered_relations(relation, type_):
    a, b = float_operands(type_, 2)
    holds, has_nan = getattr(operator, relation)(a, b), np.isnan(a) | np.isnan(b)
    assert (evaluate(f"setp.{relation}.{type_}", bool, a, b) == holds & ~has_nan).all()
    assert (evaluate(f"setp.{relation}u.{type_}", bool, a, b) == holds | has_nan).all()


def test_other_comparisons():
    a, b = float_operands("f32", 2)
    has_nan = np.isnan(a) | np.isnan(b)
    assert (evaluate("setp.nan.f32", bool, a, b) == has_nan).all()
    assert (evaluate("set.num.f32.f32", np.float32, a, b) == ~has_nan).all()
    assert (evaluate("setp.lt.ftz.f32", bool, a, b) == (flushed(a) < flushed(b))).all()
    assert_same_floats(
        evaluate("slct.ftz.f32.f32", a.dtype, a, -a, b), np.where(flushed(b) >= 0, a, -a)
    )
    assert_same_floats(
        evaluate("copysign.f32", a.dtype, a, b), np.where(np.signbit(a), -abs(b), abs(b))
    )


def test_comparisons_of_pairs():
    a, b = float_operands("f16", 2)
    assert (evaluate("set.lt.f16x2.f16x2", np.float16, a, b, pack=2) == (a < b)).all()
    assert (evaluate("set.lt.u32.f16x2", np.int16, a, b, pack=2) == -1 * (a < b)).all()
    code = "setp.lt.f16x2 %p8|%p9, {1}, {2}; selp.u32 {0}, 1, 0, %p8; @%p9 add.u32 {0}, {0}, 65536;"
    assert (evaluate(code, np.int16, a, b, pack=2) == (a < b)).all()


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("finite", [1, 1, 1, 0, 0]),
        ("infinite", [0, 0, 0, 1, 0]),
        ("number", [1, 1, 1, 1, 0]),
        ("notanumber", [0, 0, 0, 0, 1]),
        ("normal", [1, 0, 1, 0, 0]),
        ("subnormal", [0, 1, 0, 0, 0]),
    ],
)
def test_properties(name, results):
    values = np.float32([0, -(2**-127), 2**-126, -np.inf, np.nan])
    assert evaluate(f"testp.{name}.f32", bool, values).tolist() == results


def test_a_modifier_that_is_not_modelled_is_named():
    with pytest.raises(Unsupported, match=r"\.oob is unknown"):
        evaluate("fma.rn.oob.f16", np.float16, *float_operands("f16", 3))
