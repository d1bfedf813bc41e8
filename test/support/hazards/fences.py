"""Proxy fences, and the waits that go with them."""

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.hazards.base import (
    ACC,
    BARRIER,
    BLACKWELL,
    MMA_DONE,
    TCGEN05,
    WGMMA,
    A,
    B,
    drain,
    fetch,
    hazard,
    in_rows,
    meet,
    same,
    smem,
    tmem,
)

# Each block takes a whole SM, and two more than there are SMs can be cancelled.
CROWDED = {"arch": BLACKWELL, "mesh": {"grid": (150,), "grid_names": ("step",)}}
CANCELLING = plgpu.TryClusterCancelResult(), BARRIER, BARRIER, smem(10)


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


@hazard("missing-cancel-fence", same, *CANCELLING, **CROWDED)
def response_overwritten_without_commit_smem(buggy, x, out, response, answered, told, _ballast):
    plgpu.try_cluster_cancel(response, answered)
    plgpu.barrier_wait(answered)
    _, found_work = plgpu.query_cluster_cancel(response, grid_names=("step",))  # note
    meet(told)

    @pl.when(found_work)
    def _():
        out[...] = x[...]
        if not buggy:
            plgpu.commit_smem()
        plgpu.try_cluster_cancel(response, answered)  # error
        plgpu.barrier_wait(answered)


@hazard("unfinished-copy", same, smem())
def block_ends_during_its_tma_store(buggy, x, out, tile):
    tile[...] = x[...]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out)  # error
    if not buggy:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
