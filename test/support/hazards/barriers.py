"""Barriers."""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.hazards.base import (
    BARRIER,
    BOTH_BLOCKS,
    FOR_TWO,
    TWO_BLOCKS,
    TWO_WARPGROUPS,
    fetch,
    hazard,
    meet,
    on,
    same,
    smem,
    twice,
)


@hazard("deadlock", same, smem(), BARRIER, BARRIER, says="arrivals")
def wait_on_the_wrong_barrier(buggy, x, out, tile, loaded, idle):
    plgpu.copy_gmem_to_smem(x, tile, loaded)
    plgpu.barrier_wait(idle if buggy else loaded)  # error
    out[...] = tile[...]


@hazard("deadlock", same, BARRIER, BARRIER, mesh=TWO_WARPGROUPS, says="arrivals")
def warpgroups_wait_for_each_other(buggy, x, out, ping, pong):
    @on("wg", 0)
    def _():
        if not buggy:
            plgpu.barrier_arrive(ping)
        plgpu.barrier_wait(pong)  # error
        out[...] = x[...]

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(ping)  # note
        plgpu.barrier_arrive(pong)


@hazard("deadlock", twice, BOTH_BLOCKS, mesh=TWO_BLOCKS, says="lacks 1 of 2 arrivals")
def one_block_does_not_arrive(buggy, x, out, both):
    me = jax.lax.axis_index("block")
    pl.when(me >= int(buggy))(lambda: plgpu.barrier_arrive(both))
    plgpu.barrier_wait(both)  # error
    out[me] = x[...]


@hazard("deadlock", twice, smem(), BARRIER, BOTH_BLOCKS, mesh=TWO_BLOCKS, says="8192 bytes")
def one_block_skips_its_half_of_a_multicast(buggy, x, out, tile, loaded, finished):
    me = jax.lax.axis_index("block")

    @pl.when(me <= int(not buggy))
    def _():
        plgpu.copy_gmem_to_smem(x, tile, loaded, collective_axes="block")
        plgpu.barrier_wait(loaded)  # error
        out[me] = tile[...]

    meet(finished)


@hazard("too-many-arrivals", lambda x: 2 * x, smem(2), BARRIER, FOR_TWO)
def two_copies_on_a_barrier_for_one(buggy, x, out, tiles, for_one, for_two):
    loaded = for_one if buggy else for_two
    plgpu.copy_gmem_to_smem(x, tiles.at[0], loaded)  # note
    plgpu.copy_gmem_to_smem(x, tiles.at[1], loaded)  # error
    plgpu.barrier_wait(loaded)
    out[...] = tiles[0] + tiles[1]


@hazard("skipped-phase", same, BARRIER)
def two_phases_before_one_wait(buggy, x, out, ready):
    plgpu.barrier_arrive(ready)
    if not buggy:
        plgpu.barrier_wait(ready)
    plgpu.barrier_arrive(ready)  # note
    plgpu.barrier_wait(ready)  # error
    out[...] = x[...]


@hazard("skipped-phase", same, BARRIER, BARRIER, BARRIER, mesh=TWO_WARPGROUPS)
def producer_two_phases_ahead(buggy, x, out, produced, consumed, finished):
    @on("wg", 0)
    def _():
        plgpu.barrier_arrive(produced)
        if not buggy:
            plgpu.barrier_wait(consumed)
        plgpu.barrier_arrive(produced)  # note
        plgpu.barrier_arrive(finished)

    @on("wg", 1)
    def _():
        if buggy:
            plgpu.barrier_wait(finished)
        plgpu.barrier_wait(produced)  # error
        plgpu.barrier_arrive(consumed)
        plgpu.barrier_wait(produced)
        out[...] = x[...]


@hazard("skipped-phase", same, smem(), BARRIER, BARRIER, BARRIER, mesh=TWO_WARPGROUPS)
def producer_that_could_be_two_phases_ahead(buggy, x, out, tile, produced, consumed, loaded):
    @on("wg", 0)
    def _():
        plgpu.barrier_wait(produced)  # error
        plgpu.barrier_arrive(consumed)
        plgpu.barrier_wait(produced)
        out[...] = tile[...]

    @on("wg", 1)
    def _():
        plgpu.barrier_arrive(produced)
        fetch(x, tile, loaded)  # Takes long enough for the consumer to keep up.
        if not buggy:
            plgpu.barrier_wait(consumed)
        plgpu.barrier_arrive(produced)  # note
