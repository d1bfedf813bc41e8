"""The work of the passes grows in step with the kernel, and each step is rewritten right."""

import cProfile
import functools

import pytest

from mosaic_passes import load, run_pipeline
from support import unrolled

KERNELS = {
    "valid": (unrolled.matmul, 0),
    "shared unswizzled buffers": (functools.partial(unrolled.matmul, swizzle=16), 1),
    "scoped unswizzled buffers": (functools.partial(unrolled.matmul, swizzle=16, shared=False), 3),
    "one short accumulator": (functools.partial(unrolled.matmul, m=32), 1),
    "transfers": (unrolled.transfers, 3),
}


def calls_to_legalize(case):
    module = load(case.capture())
    with cProfile.Profile() as profile:
        diagnostics = run_pipeline(module, "mosaic-legalize")
    assert [d for d in diagnostics if d.severity == "error"] == []
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", KERNELS)
def test_each_further_step_takes_as_many_calls(name):
    build, _ = KERNELS[name]
    _, few, more, most = (calls_to_legalize(build(steps)) for steps in (2, 2, 12, 22))
    assert most - more <= 1.05 * (more - few)


@pytest.mark.parametrize("name", KERNELS)
def test_every_step_computes_the_right_numbers(name):
    build, remarks = KERNELS[name]
    assert len(build(3).assert_simulates_right(legalize=True)) == remarks


def test_mmas_that_share_nothing_are_padded_one_by_one():
    assert len(unrolled.matmul(3, m=32, shared=False).assert_simulates_right(legalize=True)) == 3
