"""Two warpgroups. The first happens to run first, so the buggy forms compute the right result."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL
from support.hazards.base import (
    BARRIER,
    FOR_TWO,
    MMA_DONE,
    TILE,
    TWO_WARPGROUPS,
    fetch,
    hazard,
    in_lanes,
    meet,
    on,
    same,
    smem,
    tmem,
)


@hazard("race", same, smem(), BARRIER, mesh=TWO_WARPGROUPS, is_symmetric=True)
def read_of_another_warpgroups_write(buggy, x, out, tile, written):
    @on("wg", 0)
    def _():
        tile[...] = x[...]  # note
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        if not buggy:
            plgpu.barrier_wait(written)
        out[...] = tile[...]  # error


@hazard("race", same, smem(), BARRIER, BARRIER, mesh=TWO_WARPGROUPS, is_symmetric=True)
def write_over_another_warpgroups_read(buggy, x, out, tile, loaded, read):
    @on("wg", 0)
    def _():
        fetch(x, tile, loaded)
        out[...] = tile[...]  # note
        plgpu.barrier_arrive(read)

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(loaded if buggy else read)
        tile[...] = jnp.zeros(TILE)  # error


@hazard("race", same, smem(), BARRIER, FOR_TWO, mesh=TWO_WARPGROUPS, is_symmetric=True)
def two_warpgroups_write(buggy, x, out, tile, cleared, written):
    @on("wg", 0)
    def _():
        tile[...] = jnp.zeros(TILE)  # note
        plgpu.barrier_arrive(cleared)
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        if not buggy:
            plgpu.barrier_wait(cleared)
        tile[...] = x[...]  # error
        meet(written)
        out[...] = tile[...]


@hazard("race", lambda x: x + 1, smem(), BARRIER, FOR_TWO, mesh=TWO_WARPGROUPS, is_symmetric=True)
def write_of_the_old_value_beside_a_new_one(buggy, x, out, tile, first, both):
    """The first store changes nothing if it runs first, and undoes the other if it runs last."""

    @on("wg", 0)
    def _():
        tile[...] = x[...]

    meet(both)

    @on("wg", 0)
    def _():
        tile[...] = x[...]  # note
        plgpu.barrier_arrive(first)

    @on("wg", 1)
    def _():
        values = x[...] + 1
        if not buggy:
            plgpu.barrier_wait(first)
        tile[...] = values  # error
        out[...] = tile[...]


@hazard("race", same, tmem(), MMA_DONE, arch=BLACKWELL, mesh=TWO_WARPGROUPS, is_symmetric=True)
def load_of_another_warpgroups_tmem_store(buggy, x, out, tile, written):
    @on("wg", 0)
    def _():
        plgpu.async_store_tmem(tile, in_lanes(x))  # note
        if not buggy:
            plgpu.commit_tmem()
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(written)
        out[...] = plgpu.async_load_tmem(tile)  # error
        plgpu.wait_load_tmem()


@hazard(
    "missing-tcgen05-fence", same, tmem(), BARRIER, MMA_DONE, arch=BLACKWELL, mesh=TWO_WARPGROUPS
)
def tmem_handed_over_through_a_plain_barrier(buggy, x, out, tile, plain, ordering):
    written = plain if buggy else ordering

    @on("wg", 0)
    def _():
        plgpu.async_store_tmem(tile, in_lanes(x))  # note
        plgpu.commit_tmem()
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(written)
        out[...] = plgpu.async_load_tmem(tile)  # error
        plgpu.wait_load_tmem()
