"""Kernels as they are written for GPUs without TMA, and some that such GPUs cannot run."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import Case, array, compiler_params, swizzled

AMPERE = "sm_80"
IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def _case(body, inputs, out, reference, arch, lane=False, **options):
    def example(rng):
        arrays = examples.like(rng, *inputs)
        return arrays, reference(*map(examples.wide, arrays))

    kernel = plgpu.kernel(body, out_type=out, compiler_params=compiler_params(lane), **options)
    return Case(kernel, tuple(inputs), arch, example)


def window(whole, part, start=(0, 0), swizzle=None, dtype="float16", arch=AMPERE, lane=False):
    """Fetches a window of a matrix with cp.async, and doubles it."""
    cut = tuple(slice(at, at + size) for at, size in zip(start, part, strict=True))

    def body(x, out, smem):
        plgpu.copy_gmem_to_smem(x.at[cut], smem, oob_mode=IN_BOUNDS)
        plgpu.wait_gmem_to_smem(0)
        layout = plgpu.Layout.WGMMA if swizzle else None
        values = plgpu.load(smem, layout=layout, optimized=False)
        plgpu.store(out, values * 2, optimized=False)

    scratch = [plgpu.SMEM(part, jnp.dtype(dtype), transforms=swizzled(swizzle, dtype))]
    shapes = [array(whole, dtype)], array(part, dtype)
    return _case(body, *shapes, lambda x: 2 * x[cut], arch, lane, scratch_types=scratch)


def pipelined_matmul(m, n, k, steps=4, dtype="float16", arch=AMPERE, delays=(0, 0), stages=2):
    """`k` is that of one step. `delays` are the `delay_release` of each operand."""
    wide = "int32" if dtype == "int8" else "float32"

    def body(a, b, out):
        def step(_, a_smem, b_smem, acc):
            return plgpu.mma(acc, a_smem[...], b_smem.transpose((1, 0))[...])

        specs = [
            plgpu.BlockSpec((rows, k), lambda i: (0, i), delay_release=delay)
            for rows, delay in zip((m, n), delays, strict=True)
        ]
        total = plgpu.emit_pipeline(
            step,
            grid=(steps,),
            in_specs=specs,
            max_concurrent_steps=stages,
            init_carry=jnp.zeros((m, n), wide),
        )(a, b)
        plgpu.store(out, total, optimized=False)

    inputs = [array((rows, steps * k), dtype) for rows in (m, n)]
    return _case(body, inputs, array((m, n), wide), lambda a, b: a @ b.T, arch)


def loaded_matmul(m, n, k, dtype="float16", arch=AMPERE):
    def body(a, b, out):
        lhs, rhs = (plgpu.load(ref, optimized=False) for ref in (a, b.transpose((1, 0))))
        product = plgpu.mma(jnp.zeros((m, n), jnp.float32), lhs, rhs)
        plgpu.store(out, product, optimized=False)

    inputs = [array((rows, k), dtype) for rows in (m, n)]
    return _case(body, inputs, array((m, n), "float32"), lambda a, b: a @ b.T, arch)


def elementwise(function, dtype, reference=None, arch=AMPERE, lane=False, **options):
    def body(x, out):
        out[...] = function(x[...])

    x = array((1024,), dtype)
    reference = reference or (lambda values: np.asarray(function(values.astype(x.dtype))))
    return _case(body, [x], jax.eval_shape(function, x), reference, arch, lane, **options)


def copying(statement, dtype="float32", arch=AMPERE, lane=False, **options):
    """`statement(x, out, smem, barrier)` runs between a load of `x` and its store."""

    def body(x, out, smem, barrier):
        smem[...] = x[...]
        statement(x, out, smem, barrier)
        out[...] = smem[...]

    x = array((1024,), dtype)
    scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    return _case(body, [x], x, lambda x: x, arch, lane, scratch_types=scratch, **options)


def staged_store(arch=AMPERE):
    """As on Hopper, its result leaves by TMA."""

    def body(x, out, smem):
        plgpu.set_max_registers(232, action="increase")

        @pl.loop(0, 2)
        def _(half):
            smem[...] = x[half] + 1
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, out.at[half])
            plgpu.wait_smem_to_gmem(0)

    x = array((2, 512), "float32")
    return _case(body, [x], x, lambda x: x + 1, arch, scratch_types=[plgpu.SMEM((512,), x.dtype)])
