"""LLVM moves arithmetic on an accumulator above the wait, which is not the author's fault."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array, swizzled


def negated_product(waits):
    def body(x, out, tile, acc, loaded):
        plgpu.copy_gmem_to_smem(x, tile, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.wgmma(acc, tile, tile.T)
        product = plgpu.wgmma_accumulator_load(acc, wait_n=int(not waits))
        plgpu.store(out, -product, optimized=False)
        plgpu.wgmma_wait(0)

    def example(rng):
        x = rng.integers(1, 4, (64, 16)).astype(np.float16)
        return [x], -(x @ x.T)

    tile = plgpu.SMEM((64, 16), jnp.float16, transforms=swizzled(32, "float16"))
    scratch = [tile, plgpu.ACC((64, 64), jnp.float32), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=array((64, 64), "float32"), scratch_types=scratch)
    return Case(kernel, (array((64, 16), "float16"),), HOPPER, example)


def test_arithmetic_above_the_wait_is_left_to_ptxas():
    case = negated_product(waits=True)
    kernel = case.compile()
    assert "xor.b32" in kernel.ptx.split("wgmma.mma_async")[1].split("wgmma.wait_group")[0]
    assert any("wait_group is injected" in each.message for each in kernel.resources.advisories)
    assert case.assert_simulates_right() == []


def test_a_value_that_is_stored_before_the_wait_is_reported():
    [warning] = negated_product(waits=False).assert_simulates_right()
    assert warning.rule == "wgmma-registers"
