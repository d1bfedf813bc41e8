"""Mistakes in the copies that fill an operand which has to grow."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, array
from support.declined.base import (
    PAIR,
    declines,
    fetch,
    launch,
    put,
    smem,
    tcgen05,
    tmem,
    wgmma,
    with_lhs,
)
from support.kernels import any_shape
from support.kernels.padded_values import load, store


def _columns_from(start_of, *, columns=72, **options):
    def prepare(a, tile):
        return fetch(a.at[:, pl.ds(start_of(), 24)], tile)

    return with_lhs(prepare, (64, columns), smem((64, 24)), m=64, k=24, **options)


@declines("bytes past a multiple of")
def misaligned_start(wrong):
    return _columns_from(lambda: 4 if wrong else 8)


@declines("say so with pl.multiple_of")
def unknown_start(wrong):
    def body(a, b, start, out, a_smem, b_smem):
        column = start[0] if wrong else pl.multiple_of(start[0], 8)
        store(out, wgmma(fetch(a.at[:, pl.ds(column, 24)], a_smem), fetch(b, b_smem).T))

    inputs = (64, 72), (64, 24), array((1,), "int32")
    return launch(body, inputs, (64, 64), *[smem((64, 24))] * 2, arch=HOPPER)


@declines("to GMEM ends inside a tile")
def copy_back_beside_other_columns(wrong):
    def body(a, out, a_smem):
        put(a_smem, wgmma(fetch(a, a_smem), a_smem.at[:24].T).astype(jnp.float16))
        plgpu.copy_smem_to_gmem(a_smem, out.at[:, :24])
        plgpu.wait_smem_to_gmem(0)

    out = array((64, 40 if wrong else 48), "float16")
    return launch(body, [(64, 24)], out, smem((64, 24)), arch=HOPPER)


@declines("a transposing copy would have to be split")
def copy_into_transposed_stages(wrong):
    def prepare(a, tile):
        fetch(a, tile.transpose((1, 0, 2, 3)) if wrong else tile)
        return tile.at[0, 0]

    return with_lhs(prepare, (2, 2, 24, 64), smem((2, 2, 24, 64)))


@declines("a gather or scatter would have to be split")
def gathered_rows(wrong):
    k = 24 if wrong else 32

    def body(a, b, rows, out, a_smem, b_smem, acc):
        fetch(a.at[load(rows, layout=plgpu.Layout.TMA_INDICES)], a_smem)
        store(out, plgpu.async_load_tmem(tcgen05(acc, a_smem, fetch(b, b_smem).T)))

    inputs = (128, k), (20, k), array((128,), "int32")
    return launch(body, inputs, (128, 20), smem((128, k)), smem((20, k)), tmem((128, 20)))


@declines("cannot share the rows of a multicast")
def multicast_of_odd_rows(wrong):
    return any_shape.multicast(64, 21 if wrong else 20, 64, True)


def _collective(fill, a, a_tile, m=128, k=64):
    """`fill(a, a_smem, loaded)` starts one copy, and gives the LHS."""

    def body(a, b, out, a_smem, b_smem, acc, loaded, done):
        me, lhs = lax.axis_index("pair"), fill(a, a_smem, loaded)
        _share(b, b_smem, loaded)

        @pl.when(me == 0)
        def _():
            plgpu.barrier_wait(loaded)
            plgpu.tcgen05_mma(acc, lhs, b_smem.T, done, accumulate=False, collective_axis="pair")

        plgpu.barrier_wait(done)
        store(out.at[pl.ds(me * m, m)], plgpu.async_load_tmem(acc))

    buffers = smem(a_tile), smem((32, k)), tmem((m, 64), collective=True)
    barriers = plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=True)
    return launch(body, [a, (64, k)], (2 * m, 64), *buffers, *barriers, **PAIR)


def _share(source, destination, loaded, axis=0):
    halves = plgpu.CopyPartition.PARTITIONED(axis)
    plgpu.copy_gmem_to_smem(
        source, destination, loaded, collective_axes="pair", leader_tracked=halves
    )
    return destination


@declines("is partitioned by stages or several axes")
def pair_shares_the_stages(wrong):
    a = (4, 40, 64) if wrong else (2, 80, 64)
    return _collective(lambda *refs: _share(*refs, axis=int(not wrong)).at[0], a, (2, 40, 64), m=40)


@declines("would put its neighbours into the padding")
def collective_k_beside_other_columns(wrong):
    a = 256, 40 if wrong else 48
    return _collective(lambda a, *refs: _share(a.at[:, :24], *refs), a, (128, 24), k=24)


@declines("while its padding is zeroed")
def operand_that_another_warpgroup_loads(wrong):
    def body(a, out, a_smem, loaded):
        @pl.when(lax.axis_index("wg") == 0)
        def _():
            plgpu.copy_gmem_to_smem(a.at[:, :24], a_smem, loaded)
            plgpu.barrier_wait(loaded)
            store(out, wgmma(a_smem, a_smem.at[:24].T) + load(a_smem).astype(jnp.float32))

    inputs, threads = [(64, 40 if wrong else 48)], {"num_threads": 2, "thread_name": "wg"}
    return launch(body, inputs, (64, 24), smem((64, 24)), plgpu.Barrier(), arch=HOPPER, **threads)
