"""Mistakes in what a kernel does with the padded result of an MMA."""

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
)
from support.kernels.padded_values import load, multiply, store


def _after(finish, out, *scratch, op="wgmma", m=24, n=20, k=32, **options):
    """`finish` takes the product, the output and `scratch`."""

    def body(a, b, *refs):
        finish(multiply(op, a, b), *refs)

    arch = "sm_100a" if op == "tcgen05" else HOPPER
    return launch(body, [(m, k), (n, k)], out, *scratch, arch=arch, **options)


def _stored(epilogue, out, **options):
    return _after(lambda x, out: store(out, epilogue(x)), out, **options)


@declines("may share bytes with its padding")
def booleans(wrong):
    dtype = "bool" if wrong else "int32"
    return _stored(lambda x: (x > 0).astype(dtype), array((24, 20), dtype))


@declines("would have to pass through SMEM, and has no byte")
def slice_of_booleans(wrong):
    def epilogue(x):
        return ((x > 0)[:, 1:4] if wrong else x[:, 1:4] > 0).astype(jnp.float32)

    return _stored(epilogue, (24, 3))


@declines("needs two layouts, and has no byte")
def result_narrowed_for_the_next_mma(wrong):
    dtype = "int4" if wrong else "int8"

    def body(a, b, c, out):
        first = plgpu.mma(jnp.zeros((24, 64), jnp.int32), load(a), load(b.T))
        store(out, plgpu.mma(jnp.zeros(out.shape, jnp.int32), first.astype(dtype), load(c.T)))

    inputs = [array((rows, 64), dtype) for rows in (24, 64, 64)]
    return launch(body, inputs, array((24, 64), "int32"), arch=HOPPER)


@declines("fits no register layout")
def column_of_one(wrong):
    return _stored(lambda x: x.max(axis=1, keepdims=wrong), (24, 1) if wrong else (24,))


@declines("which no register layout shares out")
def large_odd_reshape(wrong):
    shape = (20, 20, 5) if wrong else (5, 25, 16)
    return _stored(lambda x: x.reshape(shape), shape, m=100)


@declines("broadcast to more than two dimensions")
def broadcast_to_three_dimensions(wrong):
    def finish(x, out):
        if wrong:
            store(out, jnp.broadcast_to(x, out.shape))
        else:
            store(out.at[0], x), store(out.at[1], x)

    return _after(finish, (2, 24, 20))


@declines("the values are broadcast along it")
def single_row_broadcast(wrong):
    def epilogue(x):
        return jnp.broadcast_to(x if wrong else x.sum(axis=0), (64, 64))

    return _stored(epilogue, (64, 64), m=1, n=64)


@declines("with differing layouts are combined")
def row_sums_of_unlike_products(wrong):
    def body(a, b, out):
        first, second = multiply("tcgen05" if wrong else "mma", a, b), multiply("mma", a, b)
        store(out, first.sum(axis=1) + second.sum(axis=1))

    return launch(body, [(128, 16), (20, 16)], (128,))


@declines("has no neutral element")
def maximum_of_float8(wrong):
    dtype = jnp.float8_e4m3fn if wrong else jnp.float16
    return _stored(lambda x: x.astype(dtype).max(axis=1).astype(jnp.float32), (24,))


def _row_maxima(wrong, m, n):
    def body(a, b, out, a_smem, b_smem, acc):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)
        if wrong:
            store(out, plgpu.async_load_tmem(acc, reduce="max")[1])
        else:
            store(out, plgpu.async_load_tmem(acc).max(axis=1))

    tiles = (m, 64), (n, 64)
    return launch(body, tiles, (m,), *map(smem, tiles), tmem((m, n)), arch="sm_103a")


@declines("a load from TMEM reduces as it loads")
def reducing_load_of_padded_columns(wrong):
    return _row_maxima(wrong, 128, 20)


@declines("a load from TMEM reduces as it loads")
def reducing_load_of_split_rows(wrong):
    return _row_maxima(wrong, 256, 64)


@declines("cannot skip padding")
def atomic_maximum_of_an_odd_shape(wrong):
    def finish(x, out):
        store(out, x.astype(jnp.int32))
        (plgpu.atomic_max if wrong else plgpu.atomic_add)(out, x.astype(jnp.int32))

    return _after(finish, array((24, 20), "int32"))


@declines("padded values go to or from a part of")
def result_stored_inside_an_operands_tile(wrong):
    def finish(x, out, tile, other):
        put(tile, jnp.zeros(tile.shape, jnp.float16))
        put(tile.at[:20] if wrong else tile, x.astype(jnp.float16))
        store(out, wgmma(tile, put(other, jnp.ones(other.shape, jnp.float16)).T))

    m = 64 if wrong else 20
    return _after(finish, (m, 64), smem((m, 64)), smem((64, 64)), m=20, n=64)


def lifted(words):
    """The kernel is the same both ways, since the boundary is its way out."""

    def register(build):
        def either_way(_):
            return build()

        either_way.__name__ = build.__name__
        return declines(words, is_lifted=True)(either_way)

    return register


@lifted("may rely on the shape of the values")
def printed():
    return _after(lambda x, out: (pl.debug_print("{}", x), store(out, x)), (8, 12), m=8, n=12)


@lifted("the values are sliced or joined along it")
def joined():
    return _stored(lambda x: jnp.concatenate([x, x]), (48, 20))


@lifted("would not consist of whole")
def sliced_inside_a_tile():
    return _stored(lambda x: x[:, 4:12], (24, 8))


@lifted("the values are reshaped")
def reshaped():
    return _stored(lambda x: x.reshape(12, 40), (12, 40))


@lifted("a padded value is stored with an atomic")
def atomic_maximum():
    def finish(x, out):
        store(out, x.astype(jnp.int32))
        plgpu.atomic_max(out, x.astype(jnp.int32))

    return _after(finish, array((64, 264), "int32"), op="tcgen05", m=64, n=264)


@lifted("another block")
def loaded_from_the_peer():
    def finish(x, out, tile, both):
        me = lax.axis_index("pair")
        put(tile, jnp.ones(tile.shape))
        meet(both)
        store(out.at[me], x + load(plgpu.cluster_ref(tile, {"pair": 1 - me})))
        meet(both)

    scratch = smem((64, 264), "float32"), BOTH
    return _after(finish, (2, 64, 264), *scratch, op="tcgen05", m=64, n=264, **PAIR)
