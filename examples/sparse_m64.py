"""A sparse Blackwell matmul with 64 rows, which JAX rejects: diagnosed, padded and compiled.

python examples/sparse_m64.py [OUTPUT.ptx]
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt

M, N, K = 64, 128, 128
# Metadata comes in tiles of 128 rows, of which this kernel uses the first 64.
METADATA_TILES = (1, K // 128, 128, 64)


def sparse_matmul(a, b, meta, out, a_smem, b_smem, meta_smem, acc, meta_tmem, loaded, done):
    for source, destination in ((a, a_smem), (b, b_smem), (meta, meta_smem)):
        plgpu.copy_gmem_to_smem(source, destination, loaded)
    plgpu.barrier_wait(loaded)
    plgpu.async_copy_sparse_metadata_to_tmem(meta_smem, meta_tmem)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, a_sparse_metadata=meta_tmem, accumulate=False)
    plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(acc)
    plgpu.wait_load_tmem()


kernel = plgpu.kernel(
    sparse_matmul,
    out_type=jax.ShapeDtypeStruct((M, N), jnp.float32),
    scratch_types=[
        plgpu.SMEM((M, K // 2), jnp.float16),
        plgpu.SMEM((K, N), jnp.float16),
        plgpu.SMEM(METADATA_TILES, jnp.uint2),
        plgpu.TMEM((M, N), jnp.float32),
        plgpu.TMEM((128, K // 2), jnp.uint2, layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT),
        plgpu.Barrier(num_arrivals=3),
        plgpu.Barrier(orders_tensor_core=True),
    ],
)
ARGS = (
    jax.ShapeDtypeStruct((M, K // 2), jnp.float16),
    jax.ShapeDtypeStruct((K, N), jnp.float16),
    jax.ShapeDtypeStruct(METADATA_TILES, jnp.uint2),
)

if __name__ == "__main__":
    print(f"As written:\n\n{mosaic_opt.check(kernel, *ARGS)}\n")

    [compiled] = mosaic_opt.compile(kernel, *ARGS, legalize=True)
    print("Legalized:\n", *compiled.diagnostics, sep="\n")

    output = pathlib.Path(sys.argv[1] if sys.argv[1:] else "build/sparse_m64.ptx")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(compiled.ptx)
    print(f"\nWrote {len(compiled.ptx.splitlines())} lines of sm_100a PTX to {output}.")
    print(f"ptxas assembled them:\n{compiled.resources}")
