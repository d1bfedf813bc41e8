"""Kernels with a `wgmma` of any types, whose operands may be in any place and order."""

from functools import partial

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, swizzled


def product(m, n, k, types=("float16", "float16", "float32"), lhs="MK", rhs="KN", swizzle=None):
    """`lhs` and `rhs` are the orders in SMEM. The LHS may also be in "registers"."""
    a_is_turned, b_is_turned = lhs == "KM", rhs == "NK"
    shapes = (k, m) if a_is_turned else (m, k), (n, k) if b_is_turned else (k, n)
    args = tuple(map(array, shapes, types[:2]))

    def body(a_gmem, b_gmem, out, a, b, acc, loaded):
        plgpu.copy_gmem_to_smem(a_gmem, a, loaded)
        plgpu.copy_gmem_to_smem(b_gmem, b, loaded)
        plgpu.barrier_wait(loaded)
        left = plgpu.load(a, optimized=False) if lhs == "registers" else a
        plgpu.wgmma(acc, left.T if a_is_turned else left, b.T if b_is_turned else b)
        plgpu.store(out, acc[...], optimized=False)

    tiles = [plgpu.SMEM(x.shape, x.dtype, transforms=swizzled(swizzle, x.dtype)) for x in args]
    scratch = [*tiles, plgpu.ACC((m, n), jnp.dtype(types[2])), plgpu.Barrier(num_arrivals=2)]
    kernel = plgpu.kernel(body, out_type=array((m, n), types[2]), scratch_types=scratch)
    return Case(kernel, args, HOPPER, examples.product(*args, a_is_turned, b_is_turned))


def side_by_side(dtypes=("float16", "int8"), tmem=(), steps=4, delay_release=1):
    """A product of each type in every step, which leaves the waiting to the next `wgmma`.

    `tmem` has buffers that the kernel allocates and does not use.
    """
    m, n, k = 64, 32, 32
    args = tuple(array((rows, steps * k), dtype) for dtype in dtypes for rows in (m, n))
    sums = ["int32" if dtype == "int8" else "float32" for dtype in dtypes]

    def body(*refs, accs, unused):
        def step(_, *tiles):
            for acc, a, b in zip(accs, tiles[::2], tiles[1::2], strict=True):
                plgpu.wgmma(acc, a, b.T)

        spec = partial(plgpu.BlockSpec, index_map=lambda i: (0, i), delay_release=delay_release)
        specs = [spec((x.shape[0], k)) for x in args]
        pipeline = plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=2)
        pipeline(*refs[: len(args)])
        for acc, out in zip(accs, refs[len(args) :], strict=True):
            plgpu.store(out, acc[...], optimized=False)

    def example(rng):
        inputs = examples.like(rng, *args)
        return inputs, [
            examples.wide(a) @ b.T for a, b in zip(inputs[::2], inputs[1::2], strict=True)
        ]

    scratch = {"accs": [plgpu.ACC((m, n), jnp.dtype(x)) for x in sums], "unused": tmem}
    kernel = plgpu.kernel(body, out_type=[array((m, n), x) for x in sums], scratch_types=scratch)
    return Case(kernel, args, HOPPER, example)
