"""Blackwell kernels on GPUs without TMEM. Each result is held against NumPy, with all checks on."""

import dataclasses
import re
from functools import partial

import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER
from support.kernels import blackwell_ports as ports
from support.kernels import tmem_programs, twins


def remarks_of(case, arch=HOPPER):
    diagnostics = dataclasses.replace(case, arch=arch).assert_simulates_right(legalize=True)
    assert {d.severity for d in diagnostics} == {"remark"}
    return " | ".join(d.message for d in diagnostics)


def error_of(case):
    [error] = dataclasses.replace(case, arch=HOPPER).check(legalize=True).diagnostics
    return error.message


@pytest.mark.parametrize(
    "case",
    [
        partial(ports.plain, m=64, n=20, dtype="uint8"),
        partial(ports.plain, dtype="float4_e2m1fn"),
        partial(ports.stated_layout, plgpu.Layout.TCGEN05_TMEM_NATIVE),
        partial(ports.reduces_as_it_loads, "absmax"),
        partial(ports.restarts, period=3),
        partial(ports.steps_from_the_data, 0),
        partial(ports.specialized, "two warpgroups"),
        partial(ports.among_warpgroups, 2, n=32),
        ports.in_chunks,
        ports.lhs_copied_to_tmem,
        ports.without_an_mma,
    ],
)
def test_the_result_is_that_of_tmem(case):
    assert "moved what was in TMEM into registers" in remarks_of(case())


def test_without_wgmma_it_goes_on_to_mma():
    assert "by mma" in remarks_of(ports.attention(), "sm_120")


@pytest.mark.parametrize(
    ("options", "adds"),
    [({"roles": "one warp"}, False), ({}, True), ({"tiles": 3, "auto_barriers": False}, True)],
)
def test_a_warpgroup_takes_the_place_of_the_warp_that_multiplies(options, adds):
    assert ("added a warpgroup" in remarks_of(ports.specialized(**options))) == adds


@pytest.mark.parametrize("seed", [1, 3, 4])
def test_tmem_passes_through_loops_and_branches(seed):
    diagnostics = tmem_programs.program(seed, HOPPER).assert_simulates_right(legalize=True)
    assert {d.rule for d in diagnostics if d.severity != "remark"} <= {"slow-rewrite"}


def test_an_mma_runs_on_and_its_flag_leaves_the_loop():
    kernel = twins.ALL["tcgen05 to wgmma"].as_written(steps=32).compile(legalize=True)
    loop = re.search(r"^(\$L__BB0_\d+):.*bra\s+\1;", kernel.ptx, re.DOTALL | re.MULTILINE)[0]
    assert "wgmma.wait_group.sync.aligned 1" in loop
    assert not re.search(r"selp\.[bf]32 .*0f00000000|mov\.[bf]32 .*0f00000000", loop)
    assert not kernel.resources.advisories


@pytest.mark.parametrize("kind", ["block-scaled", "collective"])
def test_the_reason_names_the_kind_of_mma(kind):
    assert f" is {kind}, and only" in error_of(twins.ALL[f"tcgen05 {kind}"].twin(steps=2))


def test_a_warp_that_moves_may_not_share_a_barrier_with_its_old_warpgroup():
    case = ports.specialized(
        inside=lambda warp, done: pl.when(warp == 3)(lambda: plgpu.barrier_wait(done))
    )
    assert "is waited on both" in error_of(case)
