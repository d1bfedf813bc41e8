"""Pallas kernels that are declined."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, array
from support.declined.base import declines
from support.kernels import side_operands, slow_ways, starts
from support.kernels.blocks import (
    fetch,
    launch,
    put,
    smem,
    tcgen05,
    tmem,
    wgmma,
    with_lhs,
)
from support.kernels.element_types import warp_level
from support.kernels.padded_values import load, multiply, store
from support.kernels.transfers import REPLICATED, Swap

RESWIZZLE = "mosaic-reswizzle"


@declines("the kernel would need ... bytes of SMEM")
def too_much_smem(wrong):
    spare = smem((212_000 if wrong else 200_000,), "int8")
    return with_lhs(lambda a, tile, _: fetch(a, tile), (72, 64), smem((72, 64)), spare, m=72)


@declines("the hardware has none")
def types_that_no_instruction_has(wrong):
    return warp_level(24, 8, 16, ("bfloat16", "bfloat16", "float16" if wrong else "float32"))


@declines("has another fault")
def operands_that_the_target_lacks(wrong):
    return dataclasses.replace(starts.chained(56, "int8"), arch="sm_103a" if wrong else "sm_100a")


@declines("in a cluster of one block")
def no_peer(wrong):
    return Swap((30,), layout=REPLICATED, cluster=(1 if wrong else 2,)).case()


@declines("cannot be addressed one by one")
def elements_of_four_bits(wrong):
    return Swap((32,), "int4" if wrong else "int8", REPLICATED).case()


@declines("4-bit elements are stored by words")
def nibbles_in_no_whole_words(wrong):
    def body(a, b, out):
        store(out.at[:, :5], multiply("wgmma", a, b).astype(jnp.int32).astype(jnp.int4))

    return launch(body, [(7, 32), (5, 32)], array((7, 6 if wrong else 8), "int4"), arch=HOPPER)


@declines("so its padding would not be zero")
def lhs_written_by_an_mma(wrong):
    return slow_ways.accumulator_is_the_next_lhs(128, 20, steps=1, in_a_warp=wrong)


@declines("with no room beside it")
def window_in_any_stage(wrong):
    def body(a, b, first, out, a_smem, b_smem, acc):
        for start in (0, 44):
            tcgen05(acc.at[:, start : start + 44], fetch(a, a_smem), fetch(b, b_smem).T)
        start = first[0] if wrong else first[0] % 2 * 44
        store(out, plgpu.async_load_tmem(acc.at[:, pl.ds(start, 8)]))

    tiles = (128, 16), (44, 16)
    inputs = [*tiles, array((1,), "int32")]
    return launch(body, inputs, (128, 8), *map(smem, tiles), tmem((128, 88)))


def _sparse(fill, k=128, columns=64):
    """`fill` takes the metadata in GMEM, SMEM and TMEM."""

    def body(a, b, meta, out, a_smem, b_smem, acc, tile, metadata):
        put(a_smem, load(a)), put(b_smem, load(b)), fill(meta, tile, metadata)
        tcgen05(acc, a_smem, b_smem.T, a_sparse_metadata=metadata)
        store(out, plgpu.async_load_tmem(acc))

    tiles, meta = ((64, k // 2), (64, k)), array((1, 1, 128, 64), "uint2")
    metadata = tmem((128, columns), "uint2", layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT)
    scratch = *map(smem, tiles), tmem((64, 64)), smem(meta.shape, "uint2"), metadata
    return launch(body, [*tiles, meta], (64, 64), *scratch)


def _copied(meta, tile, metadata):
    plgpu.async_copy_sparse_metadata_to_tmem(fetch(meta, tile), metadata)


@declines("ends inside a group of 4 sparse elements")
def sparse_k_in_no_whole_groups(wrong):
    return _sparse(_copied, k=42 if wrong else 44)


@declines("it needs ... sparse metadata, not")
def too_little_metadata(wrong):
    return _sparse(_copied, k=96, columns=32 if wrong else 48)


@declines("is an operand of async_store_tmem, which cannot be padded")
def metadata_loaded_in_two_bits(wrong):
    def stored(meta, _, metadata):
        plgpu.async_store_tmem(metadata, load(meta.at[0, 0]))

    return _sparse(stored if wrong else _copied)


@declines("the scales do not tell")
def scales_that_suit_two_block_sizes(wrong):
    return side_operands.matmul(128, 16, 32, side_operands.MXFP4, whole_tiles=wrong)


@declines("may rely on its layout")
def inline_code_on_transforms_that_do_not_fit(wrong):
    def body(x, out, tile):
        put(tile, load(x))
        if wrong:
            plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(lambda *_: None)(tile)
        store(out, load(tile))

    tile = functools.partial(smem, (64, 40), "float32", 128)
    return launch(body, [array((64, 40), "float32")], (64, 40), tile)


@declines("do not suit the other", passes=None)
def one_member_states_transforms(wrong):
    def body(x, out, union):
        first, second = union
        put(first, load(x, layout=plgpu.Layout.WGMMA))
        plgpu.copy_smem_to_gmem(second, out)
        plgpu.wait_smem_to_gmem(0)

    members = smem((64, 64), "float32", 128 if wrong else None), smem((32, 128), "float32")
    return launch(body, [array((64, 64), "float32")], (32, 128), plgpu.RefUnion(*members))


@declines("no transforms suit all the ops", passes=None)
def operand_filled_through_another_shape(wrong):
    shape = (32, 128) if wrong else (64, 64)

    def body(a, b, out, union, b_smem):
        filled, operand = union
        fetch(a, filled)
        store(out, wgmma(operand, fetch(b, b_smem)))

    union = plgpu.RefUnion(smem(shape), smem((64, 64)))
    return launch(body, [shape, (64, 64)], (64, 64), union, smem((64, 64)), arch=HOPPER)


@declines("cannot take the ...-byte swizzle", passes=RESWIZZLE)
def rows_narrower_than_a_swizzle(wrong):
    n = 8 if wrong else 16

    def body(a, b, out, b_smem):
        store(out, wgmma(load(a), fetch(b, b_smem)))

    return launch(body, [(64, 64), (64, n)], (64, n), smem((64, n), swizzle=16), arch=HOPPER)


@declines("is not known to ... whole ... tiles", passes=RESWIZZLE)
def view_narrower_than_a_swizzle(wrong):
    def prepare(a, tile):
        width = 8 if wrong else 16
        put(fetch(a, tile).at[:, :width], jnp.zeros((64, width), jnp.float16))
        return tile

    return with_lhs(prepare, (64, 64), smem((64, 64), swizzle=16), m=64)


@declines("is not known to ... whole ... tiles", passes=RESWIZZLE)
def array_of_no_whole_tiles(wrong):
    a, tile = (64, 72 if wrong else 80), smem((64, 64), swizzle=16)
    return with_lhs(lambda a, tile: fetch(a.at[:, :64], tile), a, tile, m=64)
