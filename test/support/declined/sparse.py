"""Mistakes in sparse and block-scaled MMAs."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array
from support.declined.base import (
    BOTH,
    PAIR,
    declines,
    fetch,
    launch,
    meet,
    put,
    smem,
    tcgen05,
    tmem,
)
from support.kernels.padded_values import load, store

TILE = (1, 1, 128, 64)


def _metadata(**options):
    return tmem((128, 64), "uint2", layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT, **options)


def _to_tmem(tile, metadata):
    plgpu.async_copy_sparse_metadata_to_tmem(tile, metadata)
    return metadata


def _copied(array_, tile, metadata):
    return _to_tmem(fetch(array_, tile), metadata)


def _sparse(prepare, *scratch, heights=(64,), n=64, k=128):
    """An MMA on operands of its own for each height. `prepare` gives their metadata."""

    def body(a, b, meta, out, *refs):
        own, others = refs[: 3 * len(heights)], refs[3 * len(heights) :]
        for i, metadata in enumerate(prepare(meta, *others)):
            a_smem, b_smem, acc = own[3 * i : 3 * i + 3]
            fetch(a.at[: heights[i]], a_smem), fetch(b, b_smem)
            tcgen05(acc, a_smem, b_smem.T, a_sparse_metadata=metadata)
            store(out.at[i, : heights[i]], plgpu.async_load_tmem(acc))

    own = (each for m in heights for each in (smem((m, k // 2)), smem((n, k)), tmem((m, n))))
    inputs = (max(heights), k // 2), (n, k), array(TILE, "uint2")
    return launch(body, inputs, (len(heights), max(heights), n), *own, *scratch)


def _plain(**options):
    return _sparse(lambda *refs: [_copied(*refs)], smem(TILE, "uint2"), _metadata(), **options)


@declines("it would have to be split")
def too_many_columns(wrong):
    return _plain(n=272 if wrong else 256)


@declines("can only be repeated in groups")
def rows_in_no_whole_groups(wrong):
    return _plain(heights=(24 if wrong else 32,))


@declines("would need padding along K too")
def short_k(wrong):
    k = 96 if wrong else 128

    def prepare(*refs):
        metadata = _copied(*refs)
        return [metadata.at[:, : k // 2] if wrong else metadata]

    return _sparse(prepare, smem(TILE, "uint2"), _metadata(), k=k)


def _two(prepare, heights=(64, 64)):
    """`prepare` takes the array, two tiles in SMEM, and two in TMEM."""
    return _sparse(prepare, *[smem(TILE, "uint2")] * 2, *[_metadata()] * 2, heights=heights)


def _apart(meta, tile, other_tile, first, second):
    return _copied(meta, tile, first), _copied(meta, other_tile, second)


@declines("MMAs use both halves of one metadata tile")
def both_halves(wrong):
    def halves(meta, tile, _, metadata, __):
        return _copied(meta, tile, metadata).at[:64], metadata.at[64:]

    return _two(halves if wrong else _apart)


@declines("an MMA on other operands shares the sparse metadata")
def one_tile_in_smem_for_two(wrong):
    def shared(meta, tile, _, first, second):
        return _copied(meta, tile, first), _to_tmem(tile, second)

    return _two(shared if wrong else _apart)


@declines("-row MMA uses other parts of the same metadata")
def lower_half_of_a_full_tile(wrong):
    def shared(meta, tile, _, metadata, __):
        return _copied(meta, tile, metadata).at[64:], metadata

    return _two(shared if wrong else _apart, heights=(64, 128))


@declines("its padding rows cannot be made legal")
def metadata_stored_to_smem(wrong):
    def prepare(meta, tile, metadata):
        return [_to_tmem(put(tile, load(meta)) if wrong else fetch(meta, tile), metadata)]

    return _sparse(prepare, smem(TILE, "uint2"), _metadata())


@declines("is not copied in tiles of")
def metadata_fetched_in_halves(wrong):
    def prepare(meta, tile, metadata):
        for rows in [slice(64), slice(64, 128)] if wrong else [slice(None)]:
            fetch(meta.at[:, :, rows], tile.at[:, :, rows])
        return [_to_tmem(tile, metadata)]

    return _sparse(prepare, smem(TILE, "uint2"), _metadata())


@declines("is not a fixed part of one")
def half_chosen_at_run_time(wrong):
    def prepare(*refs):
        return [_copied(*refs).at[pl.ds(lax.rem(jnp.int32(64), 128) if wrong else 64, 64)]]

    return _sparse(prepare, smem(TILE, "uint2"), _metadata())


@declines("does not come from SMEM in whole tiles")
def metadata_stored_from_registers(wrong):
    def prepare(meta, tile, metadata):
        if not wrong:
            return [_copied(meta, tile, metadata)]
        plgpu.async_store_tmem(metadata, load(meta.at[0, 0]))
        return [metadata]

    return _sparse(prepare, smem(TILE, "uint2"), _metadata())


@declines("would be split along a partitioned axis")
def pair_shares_rows_of_the_metadata(wrong):
    def body(a, b, meta, out, a_smem, b_smem, tile, acc, metadata, loaded, both):
        me, halves = lax.axis_index("pair"), plgpu.CopyPartition.PARTITIONED(2 if wrong else 0)
        plgpu.copy_gmem_to_smem(meta, tile, loaded, collective_axes="pair", leader_tracked=halves)
        pl.when(me == 0)(lambda: plgpu.barrier_wait(loaded))
        fetch(a, a_smem), fetch(b, b_smem), meet(both)
        plgpu.async_copy_sparse_metadata_to_tmem(tile, metadata, collective_axis="pair")
        tcgen05(acc, a_smem, b_smem, a_sparse_metadata=metadata, collective_axis="pair")
        store(out.at[me], plgpu.async_load_tmem(acc))

    inputs = (64, 64), (128, 64), array((1, 1, 256, 64) if wrong else (2, 1, 128, 64), "uint2")
    in_tmem = tmem((64, 128), collective=True), _metadata(collective=True)
    buffers = smem((64, 64)), smem((128, 64)), smem(TILE, "uint2"), *in_tmem
    return launch(body, inputs, (2, 64, 128), *buffers, plgpu.Barrier(), BOTH, **PAIR)


def _scaled(m, n=64, rows=slice(None), **options):
    dtype, scale, layout = "float8_e4m3fn", "float8_e8m0fnu", plgpu.TMEMLayout.SCALES_LAYOUT
    axis = {"collective_axis": "pair"} if options else {}

    def body(a, b, scales, out, a_smem, b_smem, tile, acc, a_scale, b_scale, *both):
        fetch(a, a_smem), fetch(b, b_smem), fetch(scales, tile)
        if axis:
            meet(*both)
        for each in (a_scale, b_scale):
            plgpu.async_copy_scales_to_tmem(tile, each, **axis)
        given = {"a_scale": a_scale.at[rows], "b_scale": b_scale}
        tcgen05(acc, a_smem, b_smem.T, **given, **axis)
        store(out.at[lax.axis_index("pair") if axis else 0], plgpu.async_load_tmem(acc))

    inputs = array((m, 128), dtype), array((n // (1 + bool(axis)), 128), dtype)
    inputs += (array((1, 1, 32, 16), scale),)
    scales = [tmem((128, 4), scale, layout=layout, collective=bool(axis))] * 2
    buffers = *(smem(x.shape, x.dtype) for x in inputs), tmem((m, n), collective=bool(axis))
    return launch(
        body, inputs, (1 + bool(axis), m, n), *buffers, *scales, *[BOTH] * bool(axis), **options
    )


@declines("are not the first rows of a tile copied from SMEM")
def scales_from_the_lower_half(wrong):
    return _scaled(m=64, rows=slice(64, 128) if wrong else slice(64))


@declines("the scales of a collective MMA are laid out for its shape")
def collective_scaled_with_few_rows(wrong):
    return _scaled(m=32 if wrong else 96, **PAIR)
