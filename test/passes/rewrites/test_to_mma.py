"""Hopper kernels on `mma`. Every result is held against NumPy, with all checks on."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.case import BLACKWELL
from support.counting import count, counting
from support.from_file import simulate_text
from support.kernels import accumulators, hopper_ports, pipelines, signs
from support.kernels.twins import Twins
from support.kernels.wgmma_types import product, side_by_side

ARCH = "sm_120"
FP8 = "float8_e4m3fn", "float8_e5m2", "float32"


def ported(case, arch=ARCH):
    return dataclasses.replace(case, arch=arch)


def remarks_of(case, arch=ARCH):
    diagnostics = ported(case, arch).assert_simulates_right(legalize=True)
    assert {d.severity for d in diagnostics} == {"remark"}
    return " | ".join(d.message for d in diagnostics)


@pytest.mark.parametrize(
    "case",
    [
        partial(hopper_ports.matmul, m=64, n=40, wait=None, lane=True),
        partial(hopper_ports.matmul, n=16, wait=0, auto_barriers=False),
        partial(hopper_ports.matmul, m=24, n=24, epilogue=lambda x: x - x.max(axis=1)[:, None]),
        partial(hopper_ports.reads_while_the_next_runs, n=16),
        partial(hopper_ports.two_roles, n=32),
        partial(signs.wgmma, lhs="registers"),
        # Its RHS lies in panels, which on Hopper one instruction spans.
        partial(product, 64, 56, 32, lhs="registers"),
    ],
)
def test_the_result_is_that_of_wgmma(case):
    assert "by mma" in remarks_of(case())


@pytest.mark.parametrize(
    ("types", "lhs", "rhs"),
    [
        (("bfloat16", "bfloat16", "float32"), "KM", "KN"),
        (("float16",) * 3, "registers", "NK"),
        (("float32",) * 3, "MK", "NK"),
        (("float32",) * 3, "registers", "NK"),
        (FP8, "MK", "NK"),
    ],
)
def test_each_type_and_order_needs_nothing_else(types, lhs, rhs):
    assert remarks_of(product(64, 32, 64, types, lhs, rhs)) == (
        "replaced the wgmma by mma, which loads its operands with ldmatrix; "
        "cost: 0 SMEM bytes, 0 TMEM columns"
    )


# In the first two, an LHS in registers is a constant.
@pytest.mark.parametrize("seed", [514, 516, 505])
def test_accumulators_pass_through_loops_and_branches(seed):
    assert "by mma" in remarks_of(accumulators.program(seed, ARCH))


def test_mmas_in_a_row_share_a_fence():
    with counting() as runs:
        ported(side_by_side(steps=3)).assert_simulates_right(legalize=True, checks=False)
    # For each of four warps: the f16 product takes two steps of K, and the i8 product one.
    in_each_step = {"mma.": 4 * (2 + 1), "ldmatrix.": 3 * (2 + 1), "fence.proxy.async": 1}
    executed = {name: count(runs[0].executed, name) / (3 * 4) for name in in_each_step}
    assert executed == in_each_step


def test_ampere_gets_no_proxy_fence():
    assert "by mma" in remarks_of(case := side_by_side(delay_release=0), "sm_80")
    assert "fence.proxy" not in ported(case, "sm_80").compile(legalize=True).ptx


def test_ampere_gets_no_proxy_fence_from_a_swap():
    twins = Twins(partial(pipelines.wgmma, a_in_registers=True), (8, 128, 64), arch="sm_80")
    kernel = twins.as_written(steps=3).compile(legalize=True)
    assert any("swapped" in d.message for d in kernel.diagnostics)
    assert "fence.proxy" not in kernel.ptx


def test_ampere_has_no_mma_for_8_bit_floats():
    with pytest.raises(mosaic_opt.KernelError, match="sm_80 has no MMA for 8-bit floats"):
        ported(side_by_side(FP8[:1]), "sm_80").compile(legalize=True)


def test_only_integers_leave_tcgen05_on_sm_103a():
    remarks = remarks_of(side_by_side(), "sm_103a")
    assert "the wgmma by mma" in remarks
    assert "the wgmma by a tcgen05_mma" in remarks


def test_mma_is_the_slow_way_where_tmem_is_full():
    case = side_by_side(["float16"], tmem=[plgpu.TMEM((128, 512), jnp.float32)])
    remark, warning = ported(case, BLACKWELL).assert_simulates_right(legalize=True)
    assert "by mma" in remark.message
    assert "TMEM columns" in remark.message.partition("; cost")[0]
    assert warning.rule == "slow-rewrite"


@pytest.mark.parametrize(("m", "further_passes"), [(64, []), (24, ["--mosaic-fit-mma"])])
def test_a_file_from_hopper_is_ported_by_single_passes(opt, m, further_passes):
    case = product(m, 32, 32)
    run = opt(case.capture(), f"--arch={ARCH}", "--mosaic-retarget", *further_passes)
    assert (run.status, run.err.count("remark: replaced the wgmma")) == (0, 1)
    assert opt(run.out, "--mosaic-verify").err == ""
    inputs, expected = case.example(np.random.default_rng(0))
    case.assert_equal(simulate_text(run.out, inputs, expected.astype(np.float32)), expected)
