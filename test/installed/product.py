"""A user's script. JAX rejects its wgmma of 40 rows, so it runs only once it is legalized."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(-2, 3, shape).astype(np.float16) for shape in ((40, 64), (64, 64)))
EXPECTED = A.astype(np.float32) @ B.astype(np.float32)


def product(a, b):
    def body(a, b, out, a_smem, b_smem, loaded):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, a_smem, b_smem)
            return acc[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC(out.shape, jnp.float32))

    scratch = [*(plgpu.SMEM(x.shape, x.dtype) for x in (a, b)), plgpu.Barrier(num_arrivals=2)]
    out = jax.ShapeDtypeStruct(EXPECTED.shape, jnp.float32)
    return plgpu.kernel(body, out_type=out, scratch_types=scratch)(a, b)


if __name__ == "__main__":
    print("equal:", np.array_equal(jax.jit(product)(A, B), EXPECTED))
