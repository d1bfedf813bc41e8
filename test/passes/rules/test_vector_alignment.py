"""`vector-alignment` reports just those loads and stores on which the simulator faults."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.case import array

ROWS, COLUMNS = 64, 32
WGMMA = {"layout": plgpu.Layout.WGMMA, "optimized": False}
store = functools.partial(plgpu.store, optimized=False)


def load_gmem(x, out, smem, window):
    store(out.at[:, :COLUMNS], plgpu.load(x.at[window], **WGMMA))


def load_smem(x, out, smem, window):
    store(out.at[:, :COLUMNS], plgpu.load(smem.at[window], **WGMMA))


def add_to_gmem(x, out, smem, window):
    plgpu.atomic_add(out.at[window], plgpu.load(x.at[:, :COLUMNS], **WGMMA), optimized=False)


def store_product(x, out, smem, window):
    """Only inference knows the layout of what is stored."""
    store(out.at[window], plgpu.load(x.at[:, :COLUMNS], **WGMMA) * 2)


def load_strided(x, out, smem, window):
    out[:, :COLUMNS] = plgpu.load(x.at[window], optimized=False)


def kernel_of(body, start, width, semantics):
    def run(x, out, smem):
        body(x, out, smem, (slice(None), pl.ds(start, COLUMNS)))

    return plgpu.kernel(
        run,
        out_type=array((ROWS, 64), "float16"),
        scratch_types=[plgpu.SMEM((ROWS, width), jnp.float16)],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics]),
    )


@pytest.mark.parametrize("semantics", ["Warpgroup", "Lane"])
@pytest.mark.parametrize(
    ("body", "start", "is_misaligned"),
    [
        (load_gmem, 1, True),
        (load_gmem, 2, False),
        (load_smem, 2, True),
        (load_smem, 8, False),
        (add_to_gmem, 1, True),
        (add_to_gmem, 2, False),
        (store_product, 3, True),
        (store_product, 6, False),
        (load_strided, 1, False),
    ],
)
def test_a_slice_that_starts_anywhere(body, start, is_misaligned, semantics):
    assert_agrees_with_the_simulator(body, start, 64, is_misaligned, semantics)


@pytest.mark.parametrize(("width", "is_misaligned"), [(36, True), (40, False)])
def test_rows_of_any_length(width, is_misaligned):
    """Under Warpgroup semantics, JAX refuses both."""
    assert_agrees_with_the_simulator(load_smem, 0, width, is_misaligned, "Lane")


def assert_agrees_with_the_simulator(body, start, width, is_misaligned, semantics):
    kernel, x = kernel_of(body, start, width, semantics), np.zeros((ROWS, 64), np.float16)
    found = [d.rule for d in mosaic_opt.check(kernel, x).diagnostics]
    assert found == ["vector-alignment"] * is_misaligned

    faults = []
    try:
        mosaic_opt.simulate(kernel, x, checks=False, rules={"vector-alignment": "off"})
    except mosaic_opt.KernelError as error:
        faults = [d.rule for d in error.diagnostics]
    assert faults == ["invalid-access"] * is_misaligned
