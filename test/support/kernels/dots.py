"""Kernels that multiply and transpose values with plain `jnp`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, compiler_params

F16, F32 = jnp.float16, jnp.float32
dot = functools.partial(jnp.dot, preferred_element_type=F32)


def _case(body, args, reference, arch, draw=examples.small_integers, **options):
    def example(rng):
        inputs = [draw(rng, each.shape, each.dtype) for each in args]
        return inputs, np.asarray(reference(*map(jnp.asarray, inputs)))

    kernel = plgpu.kernel(body, out_type=jax.eval_shape(reference, *args), **options)
    return Case(kernel, tuple(args), arch, example)


def of_values(function, *shapes, dtype=F16, arch=HOPPER, lane=False, **options):
    """Applies `function` to whole arrays in GMEM. `dtype` may be a list."""

    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    args = list(map(array, shapes, dtypes))
    return _case(body, args, function, arch, compiler_params=compiler_params(lane), **options)


def any_integers(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def pipelined(arch, steps=3, m=128, n=64, k=32):
    def step(_, a, b, acc):
        acc += a[...] @ b[...]
        return acc

    def body(a, b, out):
        specs = [
            plgpu.BlockSpec((m, k), lambda i: (0, i)),
            plgpu.BlockSpec((k, n), lambda i: (i, 0)),
        ]
        zeros = jnp.zeros((m, n), F32)
        out[...] = plgpu.emit_pipeline(
            step, grid=(steps,), in_specs=specs, max_concurrent_steps=2, init_carry=zeros
        )(a, b)

    return _case(body, [array((m, steps * k), F16), array((steps * k, n), F16)], dot, arch)


def chained_in_a_loop(arch):
    """The shape of attention, in which `q` is the same in every step."""

    def body(q_gmem, k_gmem, out):
        q = q_gmem[...]

        def step(i, acc):
            k = k_gmem[pl.ds(i * 40, 40)]
            return acc + dot(q @ k.T, k)

        out[...] = lax.fori_loop(0, 2, step, jnp.zeros(out.shape, F32))

    args = [array((50, 32), F16), array((80, 32), F16)]
    return _case(body, args, lambda q, k: dot(q @ k.T, k), arch)


def with_smem(between, arch=HOPPER, warpgroups=1):
    """Each warpgroup loads its RHS from SMEM, and calls `between` before it multiplies."""

    def body(x_gmem, out, smem, barrier):
        own = lax.axis_index("wg")
        x = x_gmem[own]
        smem[own] = x
        y = smem[own]
        out[own] = between(lambda: dot(x, y.T), smem.at[own], barrier)

    return _case(
        body,
        [array((warpgroups, 64, 32), F16)],
        lambda x: jnp.einsum("wik,wjk->wij", x, x, preferred_element_type=F32),
        arch,
        scratch_types=[
            plgpu.SMEM((warpgroups, 64, 32), F16),
            plgpu.Barrier(num_arrivals=warpgroups),
        ],
        num_threads=warpgroups,
        thread_name="wg",
    )
