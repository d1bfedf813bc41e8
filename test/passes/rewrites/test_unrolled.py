"""The work of the passes grows in step with the kernel, and each step is rewritten right."""

import functools

import pytest
from jaxlib.mlir import ir

from mosaic_passes import load, run_pipeline
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import walk
from support.kernels import any_shape, shipped, unrolled
from support.work import calls_to_legalize

pytestmark = pytest.mark.slow

KERNELS = {
    "valid": (unrolled.matmul, 0),
    "shared unswizzled buffers": (functools.partial(unrolled.matmul, swizzle=16), 1),
    "scoped unswizzled buffers": (functools.partial(unrolled.matmul, swizzle=16, shared=False), 3),
    "one short accumulator": (functools.partial(unrolled.matmul, m=32), 1),
    "a short accumulator each": (functools.partial(unrolled.matmul, m=32, shared=False), 1),
    "transfers": (unrolled.transfers, 3),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_further_step_takes_as_many_calls(name):
    build, _ = KERNELS[name]
    _, few, more, most = (calls_to_legalize(build(steps).capture()) for steps in (2, 2, 12, 22))
    assert most - more <= 1.05 * (more - few)


@pytest.mark.parametrize("name", KERNELS)
def test_every_step_computes_the_right_numbers(name):
    build, remarks = KERNELS[name]
    assert len(build(3).assert_simulates_right(legalize=True)) == remarks


@pytest.mark.parametrize("op", ["tcgen05", "wgmma"])
@pytest.mark.parametrize("feed", ["stages", "scopes", "union"])
def test_repeats_of_a_statement_are_fitted_at_once(op, feed):
    case = any_shape.k_loop(op, 24, 40, 24, 2, feed=feed, margin=8, repeats=3)
    [remark] = case.assert_simulates_right(legalize=True)
    assert "with 2 more from repeats of this statement" in remark.message


def test_tall_accumulators_of_different_statements_are_each_split():
    case = any_shape.k_loop("tcgen05", 256, 32, 32, 1, repeats=2)
    module = load(case.capture())
    last = [op for op in walk(module.operation) if op.name == TCGEN05_MMA][-1]
    last.location = ir.Location.file("elsewhere.py", 1, 1, context=module.context)
    assert [d.severity for d in run_pipeline(module, "mosaic-legalize")] == ["remark"] * 2


def test_repeats_that_do_not_fit_together_are_declined():
    case = any_shape.k_loop("wgmma", 24, 320, 144, 3, "int8", transpose_b=True, repeats=2)
    report = case.check(legalize=True)
    assert "more than the 232448 of sm_90a" in report.diagnostics[-1].message


def test_many_repeats_that_do_not_fit_are_declined_at_once():
    report = unrolled.matmul(30, m=32, shared=False).check(legalize=True)
    assert {(d.severity, d.rule) for d in report.diagnostics} == {("error", "mma-m")}
    assert "more than the 232448 of sm_90a" in report.diagnostics[0].message


@pytest.mark.parametrize("name", ["blackwell_matmul_collective", "blackwell_ragged_dot"])
def test_a_valid_production_kernel_takes_few_calls_for_each_op(name):
    """A rule that runs the kernel's loops takes hundreds."""
    text = shipped.CASES[name].capture()
    assert calls_to_legalize(text) < 100 * len(walk(load(text).operation))
