"""Hopper kernels on Blackwell. Every result is held against NumPy, with all checks on."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

import mosaic_opt
from support.case import BLACKWELL
from support.counting import count, counting
from support.from_file import simulate_text
from support.kernels import accumulators, hopper_ports, signs


def ported(case, arch=BLACKWELL):
    return dataclasses.replace(case, arch=arch)


def remarks_of(case):
    diagnostics = ported(case).assert_simulates_right(legalize=True)
    assert {d.severity for d in diagnostics} == {"remark"}
    return " | ".join(d.message for d in diagnostics)


def in_each_step(kernel, monkeypatch):
    """How often a warp executes each of the instructions that the port is made of."""
    with counting() as runs:
        for steps in (3, 4):
            monkeypatch.setattr(hopper_ports, "STEPS", steps)
            ported(kernel()).assert_simulates_right(legalize=True, checks=False)
    step = runs[1].executed - runs[0].executed
    return {name: count(step, f"tcgen05.{name}.") for name in ("mma", "commit", "ld", "st")}


@pytest.mark.parametrize(
    "case",
    [
        partial(hopper_ports.matmul, wait=0),
        partial(hopper_ports.matmul, wait=None),
        partial(hopper_ports.matmul, m=192, n=40, lane=True),
        partial(hopper_ports.matmul, m=256, auto_barriers=False),
        partial(hopper_ports.matmul, m=24, n=24, epilogue=lambda x: x - x.max(axis=1)[:, None]),
        hopper_ports.reads_while_the_next_runs,
        partial(signs.wgmma, lhs="registers"),
    ],
)
def test_the_result_is_that_of_wgmma(case):
    assert "by tcgen05_mma" in remarks_of(case()).replace("by a ", "by ")


@pytest.mark.parametrize(("m", "memory"), [(64, "SMEM"), (128, "TMEM")])
def test_an_lhs_in_registers_goes_where_jax_can_take_it(m, memory):
    assert f"LHS in registers passes through {memory}" in remarks_of(hopper_ports.rescales(m))


def test_only_the_warpgroups_that_multiply_get_columns():
    assert "512 TMEM columns" in remarks_of(hopper_ports.two_roles())


def test_halves_of_the_rows_are_stored_from_one_mma():
    remarks = remarks_of(hopper_ports.stores_halves())
    assert "two MMAs" not in remarks
    assert "through SMEM" not in remarks


def test_rows_that_meet_keep_the_layout_of_wgmma():
    remarks = remarks_of(hopper_ports.matmul(epilogue=lambda x: jnp.maximum(x[:64], x[64:])))
    assert "128 rows take two MMAs, since the slice" in remarks
    assert "through SMEM" not in remarks


@pytest.mark.parametrize("seed", [1, 3, 7, 12, 16, 28])
def test_accumulators_pass_through_loops_and_branches(seed):
    diagnostics = accumulators.program(seed, BLACKWELL).assert_simulates_right(legalize=True)
    assert {d.rule for d in diagnostics if d.severity != "remark"} <= {"slow-rewrite"}


def test_an_accumulator_stays_in_tmem(monkeypatch):
    # K=32 takes two instructions, for all 128 rows.
    expected = {"mma": 2, "commit": 1, "ld": 0, "st": 0}
    assert in_each_step(hopper_ports.matmul, monkeypatch) == expected


def test_a_rescaled_accumulator_crosses_once_each_way(monkeypatch):
    # Each of the four warps moves each half of the columns with one instruction.
    expected = {"mma": 4, "commit": 1, "ld": 8, "st": 8}
    assert in_each_step(hopper_ports.rescales, monkeypatch) == expected


def test_an_mma_runs_on_after_its_step():
    """So a stage that is released at once is refilled too early, as it would be on Hopper."""
    case = ported(hopper_ports.matmul(wait=1, delay_release=0))
    with pytest.raises(mosaic_opt.KernelError, match=r"race|early-access"):
        case.assert_simulates_right(legalize=True)


def test_a_file_from_hopper_is_ported_by_the_pass_alone(opt):
    case = hopper_ports.two_roles(n=32)
    once = opt(case.capture(), f"--arch={BLACKWELL}", "--mosaic-retarget")
    assert "remark: replaced 2 wgmmas" in once.err
    assert opt(once.out, "--mosaic-legalize").err == ""
    inputs, expected = case.example(np.random.default_rng(0))
    case.assert_equal(simulate_text(once.out, inputs, expected.astype(np.float32)), expected)
