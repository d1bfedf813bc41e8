"""One `wgmma`, of any types, with its operands in any place and order."""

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
