"""Asynchronous work and the warpgroup that starts it."""

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, array, swizzled
from support.hazards.base import (
    ACC,
    BARRIER,
    COLUMNS,
    FACTORS,
    MMA_DONE,
    TCGEN05,
    TILE,
    WGMMA,
    A,
    B,
    drain,
    fetch,
    hazard,
    in_lanes,
    same,
    smem,
    tmem,
)

WIDE = array((COLUMNS, 2 * COLUMNS), "float16")


@hazard("race", same, smem(), BARRIER)
def read_before_wait(buggy, x, out, tile, loaded):
    plgpu.copy_gmem_to_smem(x, tile, loaded)  # note
    if not buggy:
        plgpu.barrier_wait(loaded)
    out[...] = tile[...]  # error
    if buggy:
        plgpu.barrier_wait(loaded)


@hazard("race", same, smem(), BARRIER, BARRIER)
def read_before_wait_for_the_same_data(buggy, x, out, tile, first, second):
    fetch(x, tile, first)
    plgpu.copy_gmem_to_smem(x, tile, second)  # note
    if not buggy:
        plgpu.barrier_wait(second)
    out[...] = tile[...]  # error
    if buggy:
        plgpu.barrier_wait(second)


@hazard("race", lambda x: np.stack([x, x + 1]), smem(), says="wait_group")
def overwritten_during_tma_store(buggy, x, out, tile):
    tile[...] = x[...]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out.at[0])  # note
    plgpu.wait_smem_to_gmem(int(buggy), wait_read_only=True)
    tile[...] = x[...] + 1  # error
    out[1] = tile[...]
    plgpu.wait_smem_to_gmem(0)


@hazard("race", same, smem(), BARRIER)
def refilled_during_tma_store(buggy, x, out, tile, loaded):
    fetch(x, tile, loaded)
    plgpu.copy_smem_to_gmem(tile, out)  # note
    plgpu.wait_smem_to_gmem(int(buggy))
    plgpu.copy_gmem_to_smem(x, tile, loaded)  # error
    plgpu.barrier_wait(loaded)
    plgpu.wait_smem_to_gmem(0)


@hazard("race", np.matmul, A, B, ACC, BARRIER, says="wgmma", **WGMMA)
def refilled_during_wgmma(buggy, a, b, out, a_smem, b_smem, acc, loaded):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.wgmma(acc, a_smem, b_smem)  # note
    plgpu.wgmma_wait(int(buggy))
    plgpu.copy_gmem_to_smem(b, b_smem, loaded)  # error
    plgpu.barrier_wait(loaded)
    out[...] = acc[...]


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, says="MMA", **TCGEN05)
def refilled_during_tcgen05_mma(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # note
    if not buggy:
        plgpu.barrier_wait(done)
    plgpu.copy_gmem_to_smem(a, a_smem, loaded)  # error
    plgpu.barrier_wait(loaded)
    if buggy:
        plgpu.barrier_wait(done)
    drain(acc, out)


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, **TCGEN05)
def accumulator_loaded_before_wait(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # note
    if not buggy:
        plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(acc)  # error
    plgpu.wait_load_tmem()
    if buggy:
        plgpu.barrier_wait(done)


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, says="wait::ld", **TCGEN05)
def mma_before_wait_load_tmem(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)
    plgpu.barrier_wait(done)
    product = plgpu.async_load_tmem(acc)  # note
    if not buggy:
        plgpu.wait_load_tmem()
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done)  # error
    plgpu.barrier_wait(done)
    out[...] = product


@hazard(
    "race",
    np.matmul,
    *(tmem(dtype="float16", packed=True), B, tmem(), BARRIER, MMA_DONE),
    says="wait::st",
    **TCGEN05,
)
def mma_before_commit_tmem(buggy, a, b, out, a_tmem, b_smem, acc, loaded, done):
    fetch(b, b_smem, loaded)
    plgpu.async_store_tmem(a_tmem, in_lanes(a))  # note
    if not buggy:
        plgpu.commit_tmem()
    plgpu.tcgen05_mma(acc, a_tmem, b_smem, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)


@hazard("race", same, tmem(), arch=BLACKWELL, says="wait::st")
def tmem_loaded_before_commit_tmem(buggy, x, out, tile):
    plgpu.async_store_tmem(tile, in_lanes(x))  # note
    if not buggy:
        plgpu.commit_tmem()
    out[...] = plgpu.async_load_tmem(tile)  # error
    plgpu.wait_load_tmem()


@hazard("race", same, smem(), smem(), BARRIER, BARRIER, says="wait on its mbarrier")
def read_after_the_wait_for_a_later_copy(buggy, x, out, first, second, early, late):
    """The simulator's copies end in order, so only happens-before shows this."""
    plgpu.copy_gmem_to_smem(x, first, early)  # note
    fetch(x, second, late)
    if not buggy:
        plgpu.barrier_wait(early)
    out[...] = first[...]  # error


@hazard(
    "race",
    lambda a, b: a.sum(0) @ b,
    B,
    ACC,
    BARRIER,
    says="wgmma.wait_group",
    operands=(array((4, *TILE), "float16"), FACTORS[1]),
)
def pipeline_without_delay_release(buggy, a, b, out, b_smem, acc, loaded):
    def step(_, a_smem):
        plgpu.wgmma(acc, a_smem, b_smem)  # note
        plgpu.wgmma_wait(1)

    fetch(b, b_smem, loaded)
    spec = plgpu.BlockSpec((None, *TILE), lambda i: (i, 0, 0), delay_release=int(not buggy))
    plgpu.emit_pipeline(step, grid=(4,), in_specs=[spec], max_concurrent_steps=2)(a)  # error
    out[...] = acc[...]


@hazard("wgmma-registers", np.matmul, A, B, ACC, BARRIER, **WGMMA)
def accumulator_read_during_wgmma(buggy, a, b, out, a_smem, b_smem, acc, loaded):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.wgmma(acc, a_smem, b_smem)  # note
    out[...] = plgpu.wgmma_accumulator_load(acc, wait_n=int(buggy))  # error


@hazard("race", lambda x: x + x[1, 3], smem(), smem(), BARRIER, BARRIER, says="byte 140 of")
def scalar_read_after_the_wait_for_a_later_copy(buggy, x, out, first, second, early, late):
    plgpu.copy_gmem_to_smem(x, first, early)  # note
    fetch(x, second, late)
    if not buggy:
        plgpu.barrier_wait(early)
    scalar = first[1, 3]  # error
    out[...] = second[...] + scalar


@hazard(
    "race",
    lambda a, _, wide: a @ wide,
    A,
    B,
    plgpu.SMEM(WIDE.shape, WIDE.dtype, transforms=swizzled(64, WIDE.dtype)),
    tmem(2 * COLUMNS),
    BARRIER,
    MMA_DONE,
    says="same accumulator and shape",
    operands=(*FACTORS, WIDE),
    arch=BLACKWELL,
)
def mmas_of_two_shapes(buggy, a, b, c, out, lhs, narrow, wide, acc, loaded, done):
    for source, destination in (a, lhs), (b, narrow), (c, wide):
        fetch(source, destination, loaded)
    plgpu.tcgen05_mma(acc.at[:, :COLUMNS], lhs, narrow, accumulate=False)  # note
    if not buggy:
        plgpu.tcgen05_commit_arrive(done)
        plgpu.barrier_wait(done)
    plgpu.tcgen05_mma(acc, lhs, wide, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)
