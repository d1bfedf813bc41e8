"""Mistakes in the MMAs themselves, and in the buffers that they use."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, array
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
    wgmma,
    with_lhs,
)
from support.kernels import starts
from support.kernels.padded_values import load, multiply, store

RESWIZZLE = "mosaic-reswizzle"


@declines("the kernel would need")
def too_much_smem(wrong):
    spare = smem((220_000 if wrong else 200_000,), "int8")
    return with_lhs(lambda a, tile, _: fetch(a, tile), (8, 64), smem((8, 64)), spare, m=8)


@declines("the MMA has another fault")
def operands_that_the_target_lacks(wrong):
    return dataclasses.replace(starts.chained(56, "int8"), arch="sm_103a" if wrong else "sm_100a")


@declines("an MMA that cannot be fitted uses it too")
def operand_shared_with_a_faulty_mma(wrong):
    def body(a, b, out, a_smem, b_smem, acc):
        fetch(a, a_smem), fetch(b, b_smem)
        store(out, plgpu.async_load_tmem(tcgen05(acc, a_smem, b_smem.T)))
        if wrong:  # Blackwell has no wgmma.
            store(out, wgmma(a_smem, b_smem.T))

    tiles = (24, 64), (64, 64)
    return launch(body, tiles, (24, 64), *map(smem, tiles), tmem((24, 64)))


@declines("an MMA that has another fault takes the values")
def result_goes_to_a_faulty_mma(wrong):
    def body(a, b, c, out):
        first = multiply("mma", a, b).astype(jnp.float16)
        store(out, multiply("wgmma" if wrong else "mma", first, c))

    return launch(body, [(24, 16), (64, 16), (64, 64)], (24, 64))


@declines("no larger or split shape suits")
def parts_too_narrow_for_the_swizzle(wrong):
    width = 32 if wrong else 128

    def body(a, b, out, b_smem):
        for start in range(0, 128, width):
            fetch(b.at[:, pl.ds(start, width)], b_smem.at[:, pl.ds(start, width)])
        store(out, wgmma(load(a), b_smem.T))

    inputs = array((24, 128), "int8"), array((64, 128), "int8")
    return launch(body, inputs, array((24, 64), "int32"), smem((64, 128), "int8"), arch=HOPPER)


@declines("with no room beside it")
def accumulator_beside_another(wrong):
    def body(a, b, out, a_smem, b_smem, acc):
        acc = acc.at[:, :20] if wrong else acc
        store(out, plgpu.async_load_tmem(tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)))

    tiles = (128, 64), (20, 64)
    return launch(body, tiles, (128, 20), *map(smem, tiles), tmem((128, 40 if wrong else 20)))


@declines("... cannot be padded, because")
@declines("the next is written by itself")
def halves_that_arrive_apart(wrong):
    return starts.sliced_operand(16, "lhs", together=not wrong)


@declines("... is used through a reshaped or strided view")
def reshaped_operand(wrong):
    shape = (3, 8, 64) if wrong else (24, 64)
    return with_lhs(lambda a, tile: fetch(a, tile).reshape(24, 64), shape, smem(shape))


@declines("is not known to start and end at the edge of a tile")
def view_inside_a_tile(wrong):
    rows = pl.ds(4 if wrong else 8, 24)
    return with_lhs(lambda a, tile: fetch(a, tile).at[rows], (32, 64), smem((32, 64)))


@declines("the stages of ... would need padding")
def stages_as_many_as_rows(wrong):
    def body(a, b, c, out, a_smem, b_smem):
        sums = wgmma(fetch(a, a_smem).at[0], fetch(b, b_smem).T).sum(axis=1)
        store(out, sums + (load(a_smem).sum(axis=(1, 2)) if wrong else load(c)))

    tiles = (8, 8, 64), (64, 64)
    return launch(body, [*tiles, (8,)], (8,), *map(smem, tiles), arch=HOPPER)


@declines("which may rely on its layout")
def operand_of_inline_code(wrong):
    def prepare(a, tile, other):
        transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
        inlined = plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),))(lambda *_: None)
        inlined(fetch(a, tile if wrong else other))
        return fetch(a, tile)

    return with_lhs(prepare, (24, 64), *[smem((24, 64), swizzle=128)] * 2)


@declines("which cannot be padded")
def operand_copied_to_tmem(wrong):
    def body(a, b, out, a_smem, b_smem, acc, b_tmem, other):
        fetch(a, a_smem), fetch(b, b_smem)
        plgpu.async_copy_smem_to_tmem(b_smem if wrong else fetch(b, other), b_tmem)
        store(out, plgpu.async_load_tmem(tcgen05(acc, a_smem, b_smem.T)))

    tiles = (array((128, 48), "float8_e4m3fn"),) * 2
    scratch = smem((128, 48), "float8_e4m3fn")
    copied = tmem((128, 48), "float8_e4m3fn", packed=True)
    return launch(body, tiles, (128, 128), scratch, scratch, tmem((128, 128)), copied, scratch)


@declines("data may pass from one to the other")
def operand_filled_through_a_union(wrong):
    def prepare(a, union):
        filled, operand = union
        fetch(a, filled if wrong else operand)
        return operand

    return with_lhs(prepare, (24, 64), plgpu.RefUnion(*[smem((24, 64), swizzle=128)] * 2))


@declines("JAX cannot slice ... by rows")
def accumulator_read_by_rows(wrong):
    def body(a, b, out, a_smem, b_smem, acc):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)
        store(out, plgpu.async_load_tmem(acc.at[:64]) if wrong else plgpu.async_load_tmem(acc)[:64])

    tiles = (96, 64), (64, 64)
    return launch(body, tiles, (64, 64), *map(smem, tiles), tmem((96, 64)))


@declines("whose shape does not suit TMEM")
def few_rows_kept_in_tmem(wrong):
    shape = 32 if wrong else 128, 20

    def body(a, b, out, kept):
        sums = multiply("mma", a, b).sum(axis=0)
        plgpu.async_store_tmem(kept, lax.broadcast_in_dim(sums, shape, [1]))
        plgpu.commit_tmem()
        store(out, plgpu.async_load_tmem(kept))

    return launch(body, [(64, 16), (20, 16)], shape, tmem(shape))


def _lhs_in_tmem(fill, k, *scratch):
    def body(a, b, out, a_tmem, b_smem, acc, *others):
        fill(a, a_tmem, *others)
        plgpu.commit_tmem()
        store(out, plgpu.async_load_tmem(tcgen05(acc, a_tmem, put(b_smem, load(b)).T)))

    buffers = tmem((128, k), "float16", packed=True), smem((64, k)), tmem((128, 64))
    return launch(body, [(128, k), (64, k)], (128, 64), *buffers, *scratch)


@declines("is written in parts")
def lhs_stored_in_parts(wrong):
    def fill(a, a_tmem):
        for part in [pl.ds(0, 16), pl.ds(16, 8)] if wrong else [slice(None)]:
            plgpu.async_store_tmem(a_tmem.at[:, part], load(a.at[:, part]))

    return _lhs_in_tmem(fill, 24)


@declines("so its padding would not be zero")
def lhs_written_by_an_mma(wrong):
    def fill(a, a_tmem, a_smem, other):
        put(a_smem, load(a))
        first = tcgen05(a_tmem if wrong else other, a_smem, a_smem.at[:24].T)
        if not wrong:
            plgpu.async_store_tmem(a_tmem, plgpu.async_load_tmem(first))

    return _lhs_in_tmem(fill, 24, smem((128, 24)), tmem((128, 24), "float16", packed=False))


@declines("the values go to or from a part of")
def odd_part_of_an_accumulator(wrong):
    def body(a, b, c, out, a_smem, b_smem, acc):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)
        part = (
            plgpu.async_load_tmem(acc.at[:, :24]) if wrong else plgpu.async_load_tmem(acc)[:, :24]
        )
        store(out, multiply("tcgen05", part.astype(jnp.float16), c))

    # Were the first MMA legal, its accumulator would be loaded in the author's shape.
    tiles = (128, 40), (64, 40)
    return launch(body, [*tiles, (64, 24)], (128, 64), *map(smem, tiles), tmem((128, 64)))


def _collective(finish, n, out, *scratch, k=64):
    """`finish` takes the accumulator of a pair's MMA, the pair's barrier, and `scratch`."""

    def body(a, b, out, a_smem, b_smem, acc, both, *others):
        me = lax.axis_index("pair")
        fetch(a, a_smem), fetch(b.at[me], b_smem)
        meet(both)
        tcgen05(acc, a_smem, b_smem.T, collective_axis="pair")
        store(out.at[me], finish(acc, both, *others))

    buffers = smem((128, k)), smem((n // 2, k)), tmem((128, n), collective=True)
    return launch(body, [(128, k), (2, n // 2, k)], (2, *out), *buffers, BOTH, *scratch, **PAIR)


@declines("... is sliced along it")
def collective_accumulator_sliced_along_n(wrong):
    def finish(acc, _):
        return (
            plgpu.async_load_tmem(acc.at[:, :16]) if wrong else plgpu.async_load_tmem(acc)[:, :16]
        )

    return _collective(finish, 48, (128, 16))


def _multiplied_again(wrong, transposed):
    """The way out is an N that needs no padding. K is then odd in its place."""
    n = 40 if wrong else 64

    def finish(acc, both, tile, other, second):
        put(tile, plgpu.async_load_tmem(acc).astype(jnp.float16))
        put(other, jnp.ones(other.shape, jnp.float16))
        meet(both)
        tcgen05(second, tile.T if transposed else tile, other.T, collective_axis="pair")
        return plgpu.async_load_tmem(second)

    m, k = (n, 128) if transposed else (128, n)
    scratch = smem((128, n)), smem((64, k)), tmem((m, 128), collective=True)
    return _collective(finish, n, (m, 128), *scratch, k=64 if wrong else 40)


@declines("another MMA sums over it")
def collective_n_is_the_next_k(wrong):
    return _multiplied_again(wrong, transposed=False)


@declines("the values share it with")
def collective_n_is_the_next_m(wrong):
    return _multiplied_again(wrong, transposed=True)


@declines("cannot take the ...-byte swizzle", passes=RESWIZZLE)
def rows_narrower_than_a_swizzle(wrong):
    n = 8 if wrong else 16

    def body(a, b, out, b_smem):
        store(out, wgmma(load(a), fetch(b, b_smem)))

    return launch(body, [(64, 64), (64, n)], (64, n), smem((64, n), swizzle=16), arch=HOPPER)


@declines("is not known to consist of whole", passes=RESWIZZLE)
def view_narrower_than_a_swizzle(wrong):
    def prepare(a, tile):
        width = 8 if wrong else 16
        put(fetch(a, tile).at[:, :width], jnp.zeros((64, width), jnp.float16))
        return tile

    return with_lhs(prepare, (64, 64), smem((64, 64), swizzle=16), m=64)


@declines("is not known to move whole", passes=RESWIZZLE)
def array_of_no_whole_tiles(wrong):
    a, tile = (64, 72 if wrong else 80), smem((64, 64), swizzle=16)
    return with_lhs(lambda a, tile: fetch(a.at[:, :64], tile), a, tile, m=64)
