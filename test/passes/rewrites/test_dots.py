"""`jnp.dot` and transposes of values. Results are held against XLA's, with all checks on."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_opt.jax_internals.hook import dot_types
from mosaic_passes import load, run_pipeline
from support.case import BLACKWELL, HOPPER
from support.counting import count, counting
from support.from_file import simulate_text
from support.kernels import dots
from support.kernels.dots import F32, of_values

RULE, CONSUMER = "unsupported-primitive", "sm_120"
Preset = lax.DotAlgorithmPreset
integers = partial(of_values, draw=dots.any_integers)


def remarks_of(case):
    diagnostics = case.assert_simulates_right(legalize=True)
    assert {d.severity for d in diagnostics} == {"remark"}
    return " | ".join(d.message for d in diagnostics)


def rewritten(case):
    """The remarks of the passes alone, which is quicker."""
    return " | ".join(d.message for d in run_pipeline(load(case.capture()), "mosaic-legalize"))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (partial(dots.chained_in_a_loop, BLACKWELL), "both operands stored to SMEM"),
        (partial(dots.pipelined, CONSUMER, m=16, k=16), "reads both operands in SMEM"),
        (partial(of_values, lambda a, b: a.T @ b, (8, 64), (8, 8), dtype=F32), "TF32"),
        (partial(of_values, jnp.matmul, (2, 5, 9), (2, 9, 3), lane=True), "unrolled into 2"),
        (partial(of_values, lambda a, b: (a @ b) * (b @ b), (6, 32), (32,)), "arithmetic"),
        (partial(of_values, partial(jnp.einsum, "i,j->ji"), (8,), (16,)), "arithmetic"),
        (partial(of_values, lambda a: (a + 1).T + a.T, (8, 24)), "by way of SMEM"),
        (partial(integers, jnp.matmul, (16, 32), (32, 8), dtype=["int32", "uint8"]), "of bytes"),
    ],
)
def test_the_result_is_that_of_xla(case, words):
    assert words in remarks_of(case())


def test_a_pipelined_sum_stays_in_tmem():
    with counting() as runs:
        for steps in (3, 4):
            assert "reads both operands in SMEM" in remarks_of(dots.pipelined(BLACKWELL, steps))
    step = runs[1].executed - runs[0].executed
    assert count(step, "tcgen05.mma.")
    for moving in ("tcgen05.ld.", "tcgen05.st.", "ld.shared", "st.shared", "ldmatrix", "stmatrix"):
        assert not count(step, moving)


def test_a_rounding_that_the_author_wrote_stays():
    case = of_values(lambda a, b, c: c + dots.dot(a, b).astype(a.dtype), *[(16, 16)] * 3)
    assert "before any rounding" not in rewritten(case)


def overwrites(multiply, smem, _):
    smem[...] = jnp.zeros_like(smem)
    return multiply()


def overwrites_for_the_next_step(multiply, smem, _):
    def step(_, previous):
        product = multiply()
        smem[...] = jnp.zeros_like(smem)
        return product

    return lax.fori_loop(0, 2, step, jnp.zeros((64, 64), F32))


def arrives(multiply, _, barrier):
    plgpu.barrier_arrive(barrier)
    return multiply()


def test_stores_of_threads_are_fenced_before_the_mma():
    assert "reads its RHS in SMEM" in remarks_of(dots.with_smem(lambda multiply, *_: multiply()))


@pytest.mark.parametrize(
    ("between", "warpgroups", "is_read_in_place"),
    [
        (overwrites, 1, False),
        (overwrites_for_the_next_step, 1, False),
        (arrives, 2, False),
        (arrives, 1, True),
    ],
)
def test_an_operand_that_may_be_overwritten_is_staged(between, warpgroups, is_read_in_place):
    remarks = rewritten(dots.with_smem(between, warpgroups=warpgroups))
    assert ("reads its RHS in SMEM" in remarks) == is_read_in_place
    assert ("stored to SMEM" in remarks) != is_read_in_place


def test_the_highest_precision_is_that_of_f32():
    a, b = (np.random.default_rng(n).standard_normal((n, 16), np.float32) for n in (16, 32))
    a[0, 0], a[1, 1], a[2, 2], b[:, 2] = np.inf, np.nan, np.finfo(F32).max, b[:, 2] / 8
    with jax.default_matmul_precision("highest"):
        case = of_values(lambda a, b: a @ b.T, a.shape, b.shape, dtype=F32)
        got = case.simulate(a, b, legalize=True, on_diagnostic=lambda _: None)
    exact = np.einsum("ik,jk->ij", a, b, dtype=np.float64)
    np.testing.assert_allclose(got, exact, rtol=2e-7, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "precision", "expected"),
    [
        ("float16 float16 float16", None, "float16 float16 float32 0"),
        ("float32 float32 float32", lax.Precision.HIGH, "float32 float32 float32 0"),
        ("float16 float32 float32", lax.Precision.HIGHEST, "float32 float32 float32 9"),
        ("float16 bfloat16 float32", None, "float32 float32 float32 0"),
        ("bfloat16 int8 float32", lax.Precision.HIGHEST, "bfloat16 bfloat16 float32 0"),
        ("float32 float16 float16", None, "float16 float16 float32 0"),
        ("float8_e5m2 float8_e5m2 float32", lax.Precision.HIGH, "float16 float16 float32 0"),
        ("float32 float32 float32", Preset.BF16_BF16_F32, "bfloat16 bfloat16 float32 0"),
        ("float32 float32 float32", Preset.BF16_BF16_F32_X3, "float32 float32 float32 3"),
        ("float32 float32 float64", None, "float64 float64 float64 0"),
        ("uint8 int16 int16", None, "uint16 int16 int32 0"),
    ],
)
def test_the_types_follow_the_precision(given, precision, expected):
    operands, *others = dot_types.choose(*map(jnp.dtype, given.split()), precision)
    assert " ".join(map(str, (*operands, *others))) == expected


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (jnp.matmul, (17, 8, 8), "hold 17 matrices"),
        (partial(jnp.dot, precision=lax.DotAlgorithm(F32, F32, F32)), (8, 8), "DotAlgorithmPreset"),
    ],
)
def test_a_decline_gives_its_reason(function, shape, reason):
    case = of_values(function, shape, shape, dtype=F32)
    [error] = case.check(legalize=True).diagnostics
    assert error.rule == RULE
    assert reason in error.message


def test_without_legalize_the_error_stays_and_offers_it():
    case = of_values(lambda a: a @ a.T, (16, 16))
    errors = case.check().diagnostics
    assert [d.message.split()[-1] for d in errors] == ["transpose", "dot_general"]
    assert all(d.rule == RULE and "legalize=True" in d.help for d in errors)


def test_a_captured_file_is_diagnosed_and_legalized():
    case = dots.pipelined(HOPPER, m=64)
    text, (inputs, expected) = case.capture(), case.example(np.random.default_rng(0))
    assert [d.rule for d in run_pipeline(load(text), "mosaic-verify")] == [RULE]
    assert [d.severity for d in run_pipeline(load(text), "mosaic-retarget")] == ["remark"]
    case.assert_equal(simulate_text(text, inputs, expected), expected)
