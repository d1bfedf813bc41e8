"""Valid kernels that ptxas has trouble with, or that share memory."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array, swizzled

VECTOR = array((128,), "float32")


def spilling():
    """Each of 1,024 threads may have 64 registers, and carries 80 values around a loop."""

    def body(x, out):
        tile = plgpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
        tile = jax.lax.fori_loop(0, x[0, 0].astype(jnp.int32), lambda _, v: v * v, tile)
        plgpu.store(out, tile, optimized=False)

    tile = array((64, 160), "float32")
    return Case(plgpu.kernel(body, out_type=tile, num_threads=8, thread_name="wg"), (tile,), HOPPER)


def serialized_wgmma():
    """Calls printf while a wgmma is in flight."""

    def body(out, a, b):
        def multiply(acc):
            plgpu.wgmma(acc, a, b)
            pl.debug_print("between")
            plgpu.wgmma(acc, a, b)
            return acc[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64), jnp.float32))

    scratch = [plgpu.SMEM((64, 64), jnp.float16, transforms=swizzled(128, "float16"))] * 2
    return Case(
        plgpu.kernel(body, out_type=array((64, 64), "float32"), scratch_types=scratch), (), HOPPER
    )


def successive_scopes():
    def body(x, out):
        def through(smem):
            smem[:128] = x[...]
            out[...] += smem[:128]

        pl.run_scoped(through, plgpu.SMEM((512,), jnp.float32))
        pl.run_scoped(through, plgpu.SMEM((256,), jnp.float32))

    return Case(plgpu.kernel(body, out_type=VECTOR), (VECTOR,))


def tmem_union():
    def body(out, union, alone):
        wide, [left, right] = union
        plgpu.async_store_tmem(wide, jnp.zeros(wide.shape, jnp.float32))
        plgpu.async_store_tmem(alone, jnp.zeros(alone.shape, jnp.float32))
        plgpu.commit_tmem()
        total = plgpu.async_load_tmem(left) + plgpu.async_load_tmem(right)
        plgpu.store(out, total, optimized=False)

    wide, half = (plgpu.TMEM((128, columns), jnp.float32) for columns in (64, 32))
    scratch = [plgpu.RefUnion(wide, [half, half]), half]
    return Case(plgpu.kernel(body, out_type=array((128, 32), "float32"), scratch_types=scratch), ())
