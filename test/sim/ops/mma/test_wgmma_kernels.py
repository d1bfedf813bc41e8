"""Pallas kernels with wgmma and mma, from the real lowering to their numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params, swizzled
from support.generated.mma import Mma
from support.generated.product import E4M3, E5M2
from support.generated.wgmma import Wgmma

K_MAJOR = {"transpose_b": True}
CONFIGS = [
    *(
        Wgmma(64, 64, 64, swizzle=swizzle, transpose_a=a, transpose_b=b, arch="sm_90a")
        for swizzle in (32, 64, 128)
        for a, b in ((False, True), (True, False))
    ),
    *(
        Wgmma(*shape, *types, **options, arch="sm_90a")
        for shape, types, options in (
            ((128, 128, 128), ("bfloat16",), {}),
            ((64, 64, 64), ("float16", "float16"), {"a_in_registers": True}),
            ((64, 24, 32), ("float32",), K_MAJOR),
            ((64, 32, 64), (E4M3,), K_MAJOR),
            ((64, 8, 32), (E5M2, "float16"), K_MAJOR),
            ((64, 48, 128), ("int8", "int32"), K_MAJOR),
        )
    ),
    Mma(64, 16, 32, **K_MAJOR, arch="sm_90a"),
    Mma(32, 16, 32, "bfloat16", **K_MAJOR, arch="sm_120"),
    Mma(16, 32, 64, E4M3, **K_MAJOR, arch="sm_120"),
    Mma(64, 8, 64, "int8", "int32", **K_MAJOR),
]


@pytest.mark.parametrize("config", CONFIGS, ids=repr)
def test_small_integers_multiply_exactly(config):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, operand.shape) for operand in config.operands())
    got = config.case().simulate(a.astype(config.dtype), b.astype(config.dtype))
    np.testing.assert_array_equal(got, np.matmul(*config.oriented(a, b)))


def assert_multiplies(
    body, dtype, acc_dtype, instruction, scratch=(), arch=BLACKWELL, transposes_a=False
):
    """`body` gets A and the transposed B, both 64 x 64. Its PTX must contain `instruction`."""
    shape, low = (64, 64), 0 if dtype.startswith("u") else -4
    a, b = np.random.default_rng(0).integers(low, low + 8, (2, *shape))
    kernel = plgpu.kernel(
        body,
        out_type=array(shape, acc_dtype),
        scratch_types=scratch,
        compiler_params=compiler_params(lane=True),
    )
    case = Case(kernel, (array(shape, dtype),) * 2, arch)
    assert instruction in case.compile().ptx
    got = case.simulate(a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(got, (a.T if transposes_a else a) @ b.T)


@pytest.mark.parametrize(
    ("dtype", "acc_dtype", "name"),
    [("int4", "int32", ".s4"), ("uint8", "int32", ".u8"), ("float64", "float64", ".f64")],
)
def test_other_types_of_mma(dtype, acc_dtype, name):
    element = jnp.dtype(dtype)

    def body(a, b, out):
        acc = plgpu.layout_cast(jnp.zeros(out.shape, acc_dtype), plgpu.Layout.MMA_ACC(element))
        lhs = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(element), optimized=False)
        rhs = plgpu.load(b.T, layout=plgpu.Layout.MMA_RHS(element), optimized=False)
        out[...] = plgpu.mma(acc, lhs, rhs)

    with jax.enable_x64(dtype == "float64"):
        assert_multiplies(body, dtype, acc_dtype, name + name)


@pytest.mark.parametrize(
    ("dtype", "acc_dtype", "load"),
    [("float16", "float32", "m8n8.x4.trans"), ("int8", "int32", "m16n16.x2.trans")],
)
def test_transposing_loads_feed_mma(dtype, acc_dtype, load):
    element = jnp.dtype(dtype)

    def body(a, b, out, smem, loaded):
        plgpu.copy_gmem_to_smem(a, smem, loaded)
        plgpu.barrier_wait(loaded)
        acc = plgpu.layout_cast(jnp.zeros(out.shape, acc_dtype), plgpu.Layout.MMA_ACC(element))
        lhs = plgpu.load(smem.T, layout=plgpu.Layout.MMA_LHS(element))
        rhs = plgpu.load(b.T, layout=plgpu.Layout.MMA_RHS(element), optimized=False)
        out[...] = plgpu.mma(acc, lhs, rhs)

    scratch = [plgpu.SMEM((64, 64), element, transforms=swizzled(64, dtype)), plgpu.Barrier()]
    assert_multiplies(body, dtype, acc_dtype, load, scratch, transposes_a=True)


def test_wgmma_with_bytes_in_registers():
    def body(a, b, out, smem, loaded):
        plgpu.copy_gmem_to_smem(b, smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, plgpu.load(a, layout=plgpu.Layout.WGMMA_8BIT, optimized=False), smem.T)
            return acc[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC(out.shape, jnp.int32))

    scratch = [plgpu.SMEM((64, 64), jnp.int8, transforms=swizzled(64, "int8")), plgpu.Barrier()]
    assert_multiplies(body, "int8", "int32", "wgmma.mma_async", scratch, HOPPER)
