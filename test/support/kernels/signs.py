"""Kernels on integers whose sign matters, with values on both sides of the top bit."""

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params, swizzled


def anything(rng, like):
    limits = jnp.iinfo(like.dtype)
    return rng.integers(limits.min, limits.max, like.shape, endpoint=True).astype(like.dtype)


def _case(body, args, out, scratch, reference, lane, arch=HOPPER):
    def example(rng):
        inputs = [anything(rng, arg) for arg in args]
        return inputs, reference(*inputs)

    params = compiler_params(lane)
    kernel = plgpu.kernel(body, out_type=out, scratch_types=scratch, compiler_params=params)
    return Case(kernel, args, arch, example)


def _product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32).T


def mma(dtype="uint8", m=64, lane=False):
    def body(a, b, out):
        lhs = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(jnp.dtype(dtype)), optimized=False)
        rhs = plgpu.load(b.T, layout=plgpu.Layout.MMA_RHS(jnp.dtype(dtype)), optimized=False)
        layout = plgpu.Layout.MMA_ACC(jnp.dtype(dtype))
        zeros = plgpu.layout_cast(jnp.zeros((m, 16), jnp.int32), layout)
        plgpu.store(out, plgpu.mma(zeros, lhs, rhs), optimized=False)

    args = array((m, 64), dtype), array((16, 64), dtype)
    return _case(body, args, array((m, 16), "int32"), [], _product, lane)


def wgmma(dtype="uint8", n=16, k=64, swizzle=64, lhs="smem", lane=False):
    """`lhs` is "smem", "registers" or "union"."""

    def body(a, b, out, a_smem, b_smem, loaded):
        a_smem = a_smem[0] if lhs == "union" else a_smem
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        operand = a_smem
        if lhs == "registers":
            operand = plgpu.load(a, layout=plgpu.Layout.WGMMA_8BIT, optimized=False)

        def multiply(acc):
            plgpu.wgmma(acc, operand, b_smem.T)
            return acc[...]

        plgpu.store(out, pl.run_scoped(multiply, plgpu.ACC((64, n), jnp.int32)), optimized=False)

    args = array((64, k), dtype), array((n, k), dtype)
    a_smem, b_smem = (_operand(arg, swizzle) for arg in args)
    if lhs == "union":
        a_smem = plgpu.RefUnion(a_smem, plgpu.SMEM((128,), jnp.float32))
    scratch = [a_smem, b_smem, plgpu.Barrier(num_arrivals=2)]
    return _case(body, args, array((64, n), "int32"), scratch, _product, lane)


def _operand(arg, swizzle):
    return plgpu.SMEM(arg.shape, arg.dtype, transforms=swizzled(swizzle, arg.dtype))


def tcgen05(lhs="uint8", rhs="uint8", lane=False):
    def body(a, b, out, a_smem, b_smem, acc, loaded, done):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.tcgen05_mma(acc, a_smem, b_smem.T, done, accumulate=False)
        plgpu.barrier_wait(done)
        plgpu.store(out, plgpu.async_load_tmem(acc), optimized=False)

    args = array((128, 64), lhs), array((16, 64), rhs)
    scratch = [*(_operand(arg, 64) for arg in args), plgpu.TMEM((128, 16), jnp.int32)]
    scratch += [plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=True)]
    return _case(body, args, array((128, 16), "int32"), scratch, _product, lane, BLACKWELL)


def atomic(kind="max", dtype="int32", lane=False):
    """In SMEM, which every release can do without `optimized=False`."""

    def body(old, new, out, smem):
        smem[...] = plgpu.load(old, layout=plgpu.Layout.WGMMA, optimized=False)
        value = plgpu.load(new, layout=plgpu.Layout.WGMMA, optimized=False)
        getattr(plgpu, f"atomic_{kind}")(smem, value)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out)
        plgpu.wait_smem_to_gmem(0)

    tile = array((64, 32), dtype)
    reference = {"min": np.minimum, "max": np.maximum, "add": np.add}[kind]
    return _case(body, (tile, tile), tile, [_operand(tile, 128)], reference, lane)


def tmem_reduction(kind="max", dtype="uint32", lane=False):
    def body(x, copy, out, tmem):
        plgpu.async_store_tmem(tmem, plgpu.load(x, layout=layout, optimized=False))
        plgpu.commit_tmem()
        loaded, reduced = plgpu.async_load_tmem(tmem, layout=layout, reduce=kind)
        plgpu.store(out, reduced, optimized=False)
        plgpu.store(copy, loaded, optimized=False)

    layout, tile = plgpu.Layout.TCGEN05_TMEM_NATIVE, array((128, 16), dtype)
    scratch, out = [plgpu.TMEM(tile.shape, tile.dtype)], (tile, array((128,), dtype))
    return _case(body, (tile,), out, scratch, lambda x: (x, getattr(x, kind)(1)), lane, "sm_103a")
