"""Kernels whose main loop has loads and stores of SMEM that a rewrite makes or changes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array

F16, F32, I8 = jnp.float16, jnp.float32, jnp.int8
STEPS = 3


def summed(function, *shapes, dtype=F16, arch=HOPPER, reference=None):
    """Adds up `function` of the refs of each step's tiles. `reference` does the same to arrays."""
    reference = reference or function
    tiles = [array(shape, dtype) for shape in shapes]
    result = jax.eval_shape(reference, *tiles)

    def step(_, *refs):
        return refs[-1] + function(*refs[:-1])

    def body(*refs):
        specs = [plgpu.BlockSpec(shape, lambda i: (i, 0)) for shape in shapes]
        zeros = jnp.zeros(result.shape, result.dtype)
        loop = plgpu.emit_pipeline(
            step, grid=(STEPS,), in_specs=specs, init_carry=zeros, max_concurrent_steps=2
        )
        plgpu.store(refs[-1], loop(*refs[:-1]), optimized=False)

    args = tuple(array((STEPS * rows, columns), dtype) for rows, columns in shapes)

    def example(rng):
        inputs = [examples.small_integers(rng, each.shape, each.dtype) for each in args]
        steps = zip(*(np.split(each, STEPS) for each in inputs), strict=True)
        return inputs, sum(np.asarray(reference(*map(jnp.asarray, each))) for each in steps)

    return Case(plgpu.kernel(body, out_type=result), args, arch, example)


def dot(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.int32 if a.dtype == I8 else F32)


def wgmma(a, b):
    def into(acc):
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(into, plgpu.ACC((a.shape[0], b.shape[1]), F32))


def with_mma(function, *shapes, **options):
    """`function` takes the MMA, and then the refs."""

    def reference(*arrays):
        return function(dot, *arrays)

    return summed(lambda *refs: function(wgmma, *refs), *shapes, reference=reference, **options)


def in_two_warpgroups(function, shape):
    """Each applies `function` to the product of its own LHS of this `shape` and a square RHS."""
    args = array((2, *shape), F16), array((shape[1],) * 2, F16)

    def reference(a, b):
        return jnp.stack([function(dot(each, b)) for each in a])

    def body(a, b, out):
        own = jax.lax.axis_index("wg")
        plgpu.store(out.at[own], function(dot(a[own], b[...])), optimized=False)

    def example(rng):
        inputs = [examples.small_integers(rng, each.shape, each.dtype) for each in args]
        return inputs, np.asarray(reference(*map(jnp.asarray, inputs)))

    result = jax.eval_shape(reference, *args)
    kernel = plgpu.kernel(body, out_type=result, num_threads=2, thread_name="wg")
    return Case(kernel, args, HOPPER, example)


def stored_in_each_step(m, n, dtype, rows):
    """Each step's product goes to a stage, which TMA takes to an array of so many `rows`."""
    args = array((rows, 64), F16), array((64, n), F16)

    def step(_, a, b, out):
        out[...] = wgmma(a, b).astype(dtype)

    def body(a, b, out):
        plgpu.emit_pipeline(
            step,
            grid=(pl.cdiv(rows, m),),
            in_specs=[
                plgpu.BlockSpec((m, 64), lambda i: (i, 0)),
                plgpu.BlockSpec((64, n), lambda i: (0, 0)),
            ],
            out_specs=[plgpu.BlockSpec((m, n), lambda i: (i, 0))],
            max_concurrent_steps=2,
        )(a, b, out)

    kernel = plgpu.kernel(body, out_type=array((rows, n), dtype))
    return Case(kernel, args, HOPPER, examples.product(*args))
