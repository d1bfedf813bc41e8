"""Kernels that copy one block of an array for each step, wherever that block lies."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array, compiler_params


def _window(starts, block):
    return tuple(map(pl.ds, starts, block))


def _places(starts, block, shape):
    """The indices of the array that a block covers, and which of its elements lie there."""
    indices = np.moveaxis(np.indices(block), 0, -1) + starts
    inside = ((indices >= 0) & (indices < shape)).all(axis=-1)
    return tuple(indices[inside].T), inside


def _case(body, inputs, out, scratch, expected, steps, in_loop=False, lane=False):
    """`body` gets the index of its step first."""

    def run(*refs):
        if in_loop:
            pl.loop(0, steps)(lambda i: body(i, *refs))
        else:
            body(jax.lax.axis_index("step"), *refs)

    kernel = plgpu.kernel(
        run,
        out_type=array(out, "float32") if out else (),
        scratch_types=scratch,
        compiler_params=compiler_params(lane),
        **({} if in_loop else {"grid": (steps,), "grid_names": ("step",)}),
    )

    def fn(*arrays):
        if out:
            return kernel(*arrays)
        target = jax.new_ref(jnp.zeros(expected.shape, jnp.float32))
        kernel(*arrays, target)
        return target[...]

    args = tuple(array(x.shape, x.dtype) for x in inputs)
    return Case(fn, args, HOPPER, lambda _: (inputs, expected))


def _numbers(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def stores(shape, block, start_of, steps=2, *, by_data=None, transforms=(), guard=None, **how):
    """Step i stores its block at `start_of(i)`. With `by_data`, it reads i from those numbers.

    `guard` is "when" or "predicate", to store only where that number is 0.
    """
    x, table = _numbers(steps, *block), np.array(by_data or range(steps), np.int32)
    expected = np.zeros(shape, np.float32)
    for i, number in enumerate(table):
        places, inside = _places(start_of(i if guard else number), block, shape)
        if not (guard and number):
            expected[places] = x[i][inside]

    def body(i, x, table, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x.at[i], tile, loaded)
        plgpu.barrier_wait(loaded)
        target = out.at[_window(start_of(table[i] if by_data and not guard else i), block)]
        if guard == "when":
            pl.when(table[i] == 0)(lambda: plgpu.copy_smem_to_gmem(tile, target))
        else:
            plgpu.copy_smem_to_gmem(tile, target, predicate=table[i] == 0 if guard else None)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(block, jnp.float32, transforms=transforms), plgpu.Barrier()]
    return _case(body, [x, table], None, scratch, expected, steps, **how)


def loads(shape, block, start_of, steps=2, *, mode=None, layout=None, **how):
    """Step i loads the block at `start_of(i)`. With a `layout`, threads pass it on."""
    x = _numbers(*shape)
    expected = np.zeros((steps, *block), np.float32)
    for i in range(steps):
        places, inside = _places(start_of(i), block, shape)
        expected[i][inside] = x[places]

    def body(i, x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x.at[_window(start_of(i), block)], tile, loaded, oob_mode=mode)
        plgpu.barrier_wait(loaded)
        if layout:
            plgpu.store(out.at[i], plgpu.layout_cast(tile[...] * 1, layout), optimized=False)
        else:
            plgpu.copy_smem_to_gmem(tile, out.at[i])
            plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(block, jnp.float32), plgpu.Barrier()]
    return _case(body, [x], expected.shape, scratch, expected, steps, **how)
