"""Mistakes in an `async_store_smem` of an odd size, and in unions."""

from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, array
from support.declined.base import declines, fetch, launch, put, smem, wgmma
from support.kernels.padded_values import load, store
from support.kernels.transfers import REPLICATED, Swap


@declines("cannot be addressed one by one")
def elements_of_four_bits(wrong):
    return Swap((32,), "int4" if wrong else "int8", REPLICATED).case()


@declines("red.async takes 32-bit integers")
def atomic_on_floats(wrong):
    return Swap((30,), "float32" if wrong else "int32", REPLICATED, atomic="add").case()


@declines("in a cluster of one block")
def no_peer(wrong):
    return Swap((30,), layout=REPLICATED, cluster=(1 if wrong else 2,)).case()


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
