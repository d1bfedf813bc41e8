"""Kernels with dense MMAs."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import BLACKWELL, HOPPER, Case, array, bits, compiler_params, swizzled


def _acc_dtype(dtype):
    return jnp.int32 if dtype == "int8" else jnp.float32


def matmul(
    op="tcgen05",
    m=128,
    n=64,
    k=64,
    dtype="float16",
    swizzles=(None, None),
    acc_shape=None,
    transpose_a=False,
    transpose_b=None,
    a_in_registers=False,
    arch=None,
    **params,
):
    """One product with `tcgen05` or `wgmma`; see `swizzled` for `swizzles`."""
    transpose_b = bits(dtype) != 16 if transpose_b is None else transpose_b
    acc_shape, acc_dtype = acc_shape or (m, n), _acc_dtype(dtype)
    shapes = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)

    def body(a, b, out, a_smem, b_smem, loaded, acc=None, done=None):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        lhs, rhs = a_smem.T if transpose_a else a_smem, b_smem.T if transpose_b else b_smem

        def multiply(acc):
            plgpu.wgmma(acc, plgpu.load(lhs, optimized=False) if a_in_registers else lhs, rhs)
            return acc[...]

        if op == "wgmma":
            result = pl.run_scoped(multiply, plgpu.ACC(acc_shape, acc_dtype))
        else:
            plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False)
            plgpu.barrier_wait(done)
            result = plgpu.async_load_tmem(acc)
        plgpu.store(out, result, optimized=False)

    scratch = [
        plgpu.SMEM(shape, jnp.dtype(dtype), transforms=swizzled(swizzle, dtype))
        for shape, swizzle in zip(shapes, swizzles, strict=True)
    ]
    scratch.append(plgpu.Barrier(num_arrivals=2))
    if op == "tcgen05":
        scratch += [plgpu.TMEM(acc_shape, acc_dtype), plgpu.Barrier(orders_tensor_core=True)]
    kernel = plgpu.kernel(
        body,
        out_type=array(acc_shape, acc_dtype),
        scratch_types=scratch,
        compiler_params=compiler_params(**params),
    )
    arch = arch or (HOPPER if op == "wgmma" else BLACKWELL)
    args = tuple(array(shape, dtype) for shape in shapes)
    return Case(kernel, args, arch, examples.product(*args, transpose_a, transpose_b))


def register_mma(acc_shape=(128, 64)):
    def body(a, b, out):
        lhs = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(jnp.float16), optimized=False)
        rhs = plgpu.load(b.T, layout=plgpu.Layout.MMA_RHS(jnp.float16), optimized=False)
        out[...] = plgpu.mma(jnp.zeros(acc_shape, jnp.float32), lhs, rhs)

    kernel = plgpu.kernel(body, out_type=array(acc_shape, "float32"))
    args = array((128, 64), "float16"), array((64, 64), "float16")
    return Case(kernel, args, example=examples.product(*args, transpose_b=True))


def pipelined_wgmma(swizzle, acc_rows=64):
    """Two warpgroups, each with its rows of a multi-stage LHS, and a transposed RHS."""
    m, n, k, steps = 64, 64, 64, 4
    transforms = swizzled(swizzle, "float16")

    def body(a, b, out):
        def compute(pipeline):
            rows = pl.ds(jax.lax.axis_index("wg") * m, m)

            def accumulate(acc):
                pipeline(acc)
                return acc[...]

            out[rows] = pl.run_scoped(accumulate, plgpu.ACC((acc_rows, n), jnp.float32))

        def step(_, a_smem, b_smem, acc):
            plgpu.wgmma(acc, a_smem.at[pl.ds(jax.lax.axis_index("wg") * m, m)], b_smem.T)
            plgpu.wgmma_wait(0)
            return acc

        plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(steps,),
            in_specs=[
                plgpu.BlockSpec((2 * m, k), lambda i: (0, i), transforms=transforms),
                plgpu.BlockSpec((n, k), lambda i: (0, i), transforms=transforms),
            ],
            max_concurrent_steps=2,
            num_compute_wgs=2,
            wg_axis="wg",
            memory_registers=40,
            compute_context=compute,
        )(a, b)

    kernel = plgpu.kernel(
        body, out_type=array((2 * m, n), "float32"), num_threads=3, thread_name="wg"
    )
    args = array((2 * m, steps * k), "float16"), array((n, steps * k), "float16")
    return Case(kernel, args, HOPPER, examples.product(*args, transpose_b=True))


def union_wgmma(swizzle, punned):
    """The LHS shares its memory with a second buffer: for the result, or as another view."""
    shape, transforms = (64, 64), swizzled(swizzle, "float16")

    def body(a, b, out, union, b_smem, loaded):
        a_smem, other = union
        plgpu.copy_gmem_to_smem(a, other if punned else a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, a_smem, b_smem)
            return acc[...]

        other[...] = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32)).astype(jnp.float16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(other, out)
        plgpu.wait_smem_to_gmem(0)

    tile = plgpu.SMEM(shape, jnp.float16, transforms=transforms)
    other = plgpu.SMEM(shape, jnp.float16, transforms=swizzled(128, "float16"))
    scratch = [plgpu.RefUnion(tile, other), tile, plgpu.Barrier(num_arrivals=2)]
    kernel = plgpu.kernel(body, out_type=array(shape, "float16"), scratch_types=scratch)
    args = (array(shape, "float16"),) * 2
    return Case(kernel, args, HOPPER, examples.product(*args))


def inline_copy():
    """`inline_mgpu` makes a TMA descriptor before the lowering, and a dialect copy reuses it."""
    shape = (128, 32)

    def body(x, out, first, second, loaded):
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
        def store(context, smem, gmem):
            context.async_copy(
                src_ref=smem, dst_ref=gmem, swizzle=mgpu.dialect.SwizzlingMode.kNoSwizzle
            )
            context.await_async_copy(0)

        for buffer in (first, second):
            plgpu.copy_gmem_to_smem(x, buffer, loaded)
            plgpu.barrier_wait(loaded)
        store(first, out)
        plgpu.copy_smem_to_gmem(second, out)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(shape, jnp.float32)] * 2 + [plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=array(shape, "float32"), scratch_types=scratch)
    return Case(kernel, (array(shape, "float32"),))
