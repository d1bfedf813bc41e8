"""The help for a kernel that does not fit in SMEM, from a jaxpr, from the IR and from a rewrite."""

import dataclasses
import os
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes import load, run_pipeline
from support.case import HOPPER, Case, array, line_of
from support.kernels import shipped

SMALL = "sm_120"
FILE = os.path.basename(__file__)


def ring(stages, rows=32, unrolled=False):
    """Stages of 16 KiB in two buffers, and as many parts of 1 KiB that the warpgroups own."""

    def body(x, out, first, second, own, loaded):
        def step(i):
            slot = i % stages
            for buffer in (first, second):
                plgpu.copy_gmem_to_smem(x, buffer.at[slot], loaded)
            plgpu.barrier_wait(loaded)

        if unrolled:
            for i in range(2 * stages):
                step(i)
        else:
            pl.loop(0, 2 * stages)(step)
        plgpu.copy_smem_to_gmem(own.at[jax.lax.axis_index("wg") % stages], out)
        plgpu.wait_smem_to_gmem(0)

    scratch = [
        plgpu.SMEM((stages, rows, 64), jnp.float32),  # First.
        plgpu.SMEM((stages, rows, 64), jnp.float32),  # Second.
        plgpu.SMEM((stages, 256), jnp.float32),
        plgpu.Barrier(num_arrivals=2),
    ]
    out = array((256,), "float32")
    kernel = plgpu.kernel(
        body, out_type=out, scratch_types=scratch, num_threads=1, thread_name="wg"
    )
    return Case(kernel, (array((rows, 64), "float32"),), SMALL)


def matmul(stages):
    """Padding K takes a stage from 14 to 16 KiB."""

    def body(a, b, out, acc):
        def step(_, lhs, rhs):
            plgpu.wgmma(acc, lhs, rhs)
            plgpu.wgmma_wait(0)

        specs = [
            plgpu.BlockSpec((64, 56), lambda i: (0, i)),
            plgpu.BlockSpec((56, 64), lambda i: (i, 0)),
        ]
        plgpu.emit_pipeline(step, grid=(16,), in_specs=specs, max_concurrent_steps=stages)(a, b)
        out[...] = acc[...]

    out = array((64, 64), "float32")
    kernel = plgpu.kernel(body, out_type=out, scratch_types=[plgpu.ACC(out.shape, out.dtype)])
    return Case(kernel, (array((64, 896), "float16"), array((896, 64), "float16")), SMALL)


def _from_jaxpr(case):
    return case.check().diagnostics


def _from_ir(case):
    module = load(dataclasses.replace(case, arch=HOPPER).capture())
    return run_pipeline(module, "mosaic-verify", arch=SMALL)


@pytest.mark.parametrize("read", [_from_jaxpr, _from_ir])
@pytest.mark.parametrize("unrolled", [False, True])
def test_it_names_the_most_stages_that_fit(read, unrolled):
    [error] = read(ring(8, unrolled=unrolled))
    lines = " and ".join(str(line_of(ring, mark)[1]) for mark in ("# First.", "# Second."))
    assert f"use 5 stages in place of 8 in the buffers on lines {lines} of {FILE};" in error.help
    assert not read(ring(5, unrolled=unrolled))


def test_where_two_stages_are_too_many_it_asks_for_smaller_ones():
    [error] = ring(3, rows=128).check().diagnostics
    assert re.search("use 2 stages in place of 3 .* half as large; or use 1 stage", error.help)
    assert ring(2, rows=64).check().ok
    assert ring(1, rows=128).check().ok


def test_a_rewrite_counts_the_stages_as_it_would_pad_them():
    [error] = (d for d in matmul(7).check(legalize=True).diagnostics if d.rule == "mma-k")
    assert "to make room, use 6 stages in place of 7" in error.message
    assert matmul(6).check(legalize=True).ok


def test_the_help_ports_jaxs_ragged_dot():
    class Sizes(shipped.Sizes):
        blocks = shipped.Sizes(512, 512, 512).blocks | {"max_concurrent_steps": 3}

    def check(case):
        return dataclasses.replace(case, arch=SMALL).check(legalize=True)

    [error] = check(shipped.SMALL["ragged_dot"]).diagnostics
    assert "use 3 stages in place of 4" in error.help
    assert check(shipped.ragged_dot(Sizes(512, 512, 512))).ok
