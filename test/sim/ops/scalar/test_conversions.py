"""`cvt` against exact fractions and ml_dtypes."""

import itertools
import math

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
    in_kernel,
    integer_operands,
    round_exactly,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

TO_INTEGER = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
SMALL = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def clamped(value, type_):
    limits = np.iinfo(dtype_of(type_))
    return min(max(value, limits.min), limits.max)


def rounded(values, type_, mode):
    return [round_exactly(x, type_, mode) if x and math.isfinite(x) else x for x in values]


def from_two_f32(opcode, dtype, values):
    """Gives one register for each two values, of which the first goes to the low half."""
    return evaluate(opcode, dtype, values[1::2], values[0::2])


@pytest.mark.parametrize(
    ("result", "source"),
    [("u32", "s8"), ("s64", "u32"), ("u64", "s16"), ("s8", "u64"), ("u16", "s32"), ("s32", "s64")],
)
def test_between_integers(result, source):
    [a], dtype = integer_operands(source), dtype_of(result)
    wrapped = evaluate(f"cvt.{result}.{source}", f"u{dtype.itemsize}", a)
    assert wrapped.tolist() == [x % 256**dtype.itemsize for x in a.tolist()]
    if not np.can_cast(a.dtype, dtype):
        saturated = evaluate(f"cvt.sat.{result}.{source}", dtype, a)
        assert saturated.tolist() == [clamped(x, result) for x in a.tolist()]


def test_wider_registers_are_cut_and_extended():
    assert evaluate("cvt.s8.s16", np.int32, np.int32([0x10080, 0x7F])).tolist() == [-128, 127]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("result", "source"), [("f16", "s32"), ("bf16", "u64"), ("f32", "s64"), ("f64", "u64")]
)
def test_integer_to_float(result, source, mode):
    [a] = integer_operands(source)
    # Just above a tie, by less than an f64 can hold.
    a[-2:] = [x % 2 ** (8 * a.itemsize - 1) for x in (2**62 + 2**54 + 1, 2**62 + 2**38 + 1)]
    actual = evaluate(f"cvt.{mode}.{result}.{source}", dtype_of(result), a)
    assert_same_floats(actual, rounded(a.tolist(), result, mode))


@pytest.mark.parametrize("mode", TO_INTEGER)
@pytest.mark.parametrize(
    ("result", "source", "of_nan"),
    [
        ("s32", "f32", 0),
        ("u8", "f16", 0),
        ("s16", "bf16", 0),
        ("s64", "f32", -(2**63)),
        ("u32", "f64", 2**31),
        ("u64", "f64", 2**63),
    ],
)
def test_float_to_integer_saturates(result, source, of_nan, mode):
    [a] = float_operands(source, 1)
    a[-6:] = [0.5, 2.5, -1.5, 2.0**31, 2.0**63, 2.0**64]
    expected = [
        of_nan if math.isnan(x) else clamped(x if math.isinf(x) else TO_INTEGER[mode](x), result)
        for x in a.astype(np.float64).tolist()
    ]
    assert evaluate(f"cvt.{mode}.{result}.{source}", dtype_of(result), a).tolist() == expected


@pytest.mark.parametrize(("mode", "type_"), list(zip(TO_INTEGER, FLOATS, strict=True)))
def test_float_to_whole_float(mode, type_):
    [a] = float_operands(type_, 1)
    values = a.astype(np.float64).tolist()
    expected = [math.copysign(TO_INTEGER[mode](x), x) if math.isfinite(x) else x for x in values]
    assert_same_floats(evaluate(f"cvt.{mode}.{type_}.{type_}", a.dtype, a), expected)


@pytest.mark.parametrize(("result", "source"), list(itertools.permutations(FLOATS, 2)))
def test_between_floats(result, source):
    [a], dtype = float_operands(source, 1), dtype_of(result)
    a[-3:] = [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 65520]
    for mode in MODES if dtype.itemsize < a.itemsize else [""]:
        actual = evaluate(".".join(filter(None, ["cvt", mode, result, source])), dtype, a)
        assert_same_floats(actual, rounded(a.astype(np.float64).tolist(), result, mode or "rn"))


@pytest.mark.parametrize(
    ("opcode", "dtype", "cases"),
    [
        (
            "cvt.rna.tf32.f32",
            "f4",
            {1 + 2**-11: 1 + 2**-10, -1 - 2**-11: -1 - 2**-10, 3.4028e38: np.inf},
        ),
        ("cvt.rn.tf32.f32", "f4", {1 + 2**-11: 1, 1 + 3 * 2**-11: 1 + 2**-9}),
        ("cvt.rz.satfinite.tf32.f32", "f4", {2 - 2**-20: 2 - 2**-10, np.inf: 2.0**128 - 2**117}),
        ("cvt.rn.satfinite.f16.f32", "f2", {1e9: 65504, -np.inf: -65504, np.nan: np.nan}),
        ("cvt.rn.relu.f16.f32", "f2", {-1: 0, 1e9: np.inf, np.nan: np.nan}),
        ("cvt.sat.f32.f32", "f4", {-1: 0, 0.5: 0.5, 7: 1, np.nan: 0}),
        ("cvt.ftz.f64.f32", "f8", {-(2**-140): -0.0, 3: 3}),
        ("cvt.rpi.ftz.s32.f32", "i4", {2**-140: 0, 2**-126: 1}),
    ],
)
def test_modifiers(opcode, dtype, cases):
    assert_same_floats(evaluate(opcode, dtype, np.float32(list(cases))), list(cases.values()))


@pytest.mark.parametrize("mode", ["rn", "rz"])
@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_pairs_of_halves(half, mode):
    [a] = float_operands("f32", 1)
    actual = from_two_f32(f"cvt.{mode}.{half}x2.f32", np.uint32, a).view(dtype_of(half))
    assert_same_floats(actual, rounded(a.tolist(), half, mode))


def every_code(name):
    return np.arange(2 ** ml_dtypes.finfo(SMALL[name]).bits, dtype=np.uint8)


@pytest.mark.parametrize("relu", ["", ".relu"])
@pytest.mark.parametrize("name", SMALL)
def test_to_small_floats(name, relu):
    dtype, largest = SMALL[name], float(ml_dtypes.finfo(SMALL[name]).max)
    exact = np.unique(every_code(name).view(dtype).astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([*float_operands("f32", 1), exact, ties, *near])
    values = values[: len(values) // 2 * 2]
    opcode = f"cvt.rn.satfinite{relu}.{name}x2.f32"
    codes = from_two_f32(opcode, np.uint8 if name == "e2m1" else np.uint16, values).view(np.uint8)
    if name == "e2m1":
        codes = np.stack([codes % 16, codes // 16], axis=1).ravel()
    bounded = np.where(values <= 0, 0, values) if relu else values
    expected = np.array(rounded(bounded.clip(-largest, largest).tolist(), dtype, "rn"))
    expected[np.isnan(values)] = np.nan if name in ("e4m3", "e5m2") else largest
    assert codes.max() <= every_code(name).max()
    assert_same_floats(codes.view(dtype), expected)


@pytest.mark.parametrize("name", SMALL)
def test_from_small_floats(name):
    codes = every_code(name)
    pairs = codes[0::2] + 16 * codes[1::2] if name == "e2m1" else codes.view(np.uint16)
    halves = evaluate(f"cvt.rn.f16x2.{name}x2", np.uint32, pairs)
    assert_same_floats(halves.view(np.float16), codes.view(SMALL[name]))


def test_pairs_of_halves_to_small_floats():
    halves = np.float16([1.0625, -1000, 3, 0.3])
    actual = evaluate("cvt.rn.satfinite.e4m3x2.f16x2", SMALL["e4m3"], halves, pack=2)
    assert_same_floats(actual, [1, -448, 3, 0.3125])


@pytest.mark.parametrize(
    ("modifiers", "codes"),
    [
        ("rz.satfinite", [0, 0, 127, 128, 128, 254, 254, 255]),
        ("rp.satfinite", [0, 1, 127, 129, 128, 254, 254, 255]),
        ("rz", [0, 0, 127, 128, 128, 254, 255, 255]),
        ("rp", [0, 1, 127, 129, 128, 255, 255, 255]),
    ],
)
def test_to_powers_of_two(modifiers, codes):
    values = np.float32([0, 1.5 * 2**-127, 1, 3, -2, 3e38, np.inf, np.nan])
    actual = from_two_f32(f"cvt.{modifiers}.ue8m0x2.f32", np.uint16, values)
    assert actual.view(np.uint8).tolist() == codes


def test_from_powers_of_two():
    scales = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)
    assert_same_floats(evaluate("cvt.rn.bf16x2.ue8m0x2", FLOATS["bf16"], scales, pack=2), scales)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("s16.s32", [0x7FFF_8000, 0x0001_FFFE]),
        ("u8.s32.b32", [0x5678_FF00, 0x5678_0100]),
        ("s4.s32.b32", [0x3456_7878, 0x3456_781E]),
    ],
)
def test_pack(types, expected):
    sources = np.int32([[70000, 1], [-70000, -2], [0x12345678] * 2])[: 1 + types.count(".")]
    assert evaluate(f"cvt.pack.sat.{types}", np.uint32, *sources).tolist() == expected


def test_stochastic_rounding_is_not_modelled():
    a = np.float32([1])
    with pytest.raises(Unsupported, match=r"cvt\.rs"):
        evaluate("cvt.rs.f16x2.f32", np.uint32, a, a, a)


def test_forms_that_jax_emits_for_a_newer_ptxas():
    bf16, integers = FLOATS["bf16"], np.arange(-128, 128).astype(np.int8)
    scales = np.resize(np.uint8([127 + 6, 127 + 2]), 256)
    scaled = evaluate("cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2", bf16, integers, scales, pack=2)
    assert_same_floats(scaled, integers / np.resize([1, 16], 256))
    small = evaluate("cvt.rn.satfinite.e4m3x2.bf16x2", SMALL["e4m3"], scaled, pack=2)
    assert_same_floats(small, scaled.astype(SMALL["e4m3"]))
    assert_same_floats(evaluate("cvt.rn.bf16x2.e4m3x2", bf16, small, pack=2), small)


@pytest.mark.parametrize(
    ("source", "results"),
    [
        ("float32", "float16 bfloat16 float8_e4m3fn float8_e5m2 float4_e2m1fn int32 int8"),
        ("float16", "float32 bfloat16 float8_e4m3fn float4_e2m1fn int16"),
        ("bfloat16", "float8_e4m3fn float4_e2m1fn"),
        ("float8_e5m2", "float32 float16"),
        ("float4_e2m1fn", "float32 bfloat16 float16"),
        ("int32", "float32 float16 bfloat16 int8 int4"),
        ("int8", "float32 bfloat16 int32"),
        ("int4", "float32 float16 bfloat16 float8_e4m3fn int8"),
    ],
)
def test_casts_in_a_kernel(source, results):
    def casts(x):
        return [x.astype(result) for result in results.split()]

    x = np.random.default_rng(0).uniform(-6, 6, 1024).astype(source)
    for actual, expected in zip(in_kernel(casts, x), casts(x.astype(np.float32)), strict=True):
        assert_same_floats(actual, expected)
