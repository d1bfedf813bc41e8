"""Proxy fences."""

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.hazards.base import (
    ACC,
    BARRIER,
    MMA_DONE,
    TCGEN05,
    WGMMA,
    A,
    B,
    drain,
    fetch,
    hazard,
    in_rows,
    same,
    smem,
    tmem,
)


@hazard("missing-proxy-fence", same, smem())
def tma_store_without_commit_smem(buggy, x, out, tile):
    tile[...] = x[...]  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out)  # error
    plgpu.wait_smem_to_gmem(0)


@hazard("missing-proxy-fence", np.matmul, A, B, ACC, BARRIER, **WGMMA)
def wgmma_without_commit_smem(buggy, a, b, out, a_smem, b_smem, acc, loaded):
    fetch(b, b_smem, loaded)
    a_smem[...] = in_rows(a)  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.wgmma(acc, a_smem, b_smem)  # error
    out[...] = acc[...]


@hazard("missing-proxy-fence", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, **TCGEN05)
def tcgen05_mma_after_too_early_a_commit_smem(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(b, b_smem, loaded)
    plgpu.commit_smem()
    a_smem[...] = in_rows(a)  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)
