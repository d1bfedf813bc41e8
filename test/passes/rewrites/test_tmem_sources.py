"""The source of a copy to TMEM gets the tiles that it needs, however it is filled and used."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.kernels.blocks import fetch, launch, put, smem, tcgen05, tmem
from support.kernels.padded_values import store

ROWS = 128


def whole(array, tile):
    fetch(array, tile)


def from_a_window(array, tile):
    fetch(array.at[-ROWS:, -tile.shape[1] :], tile)


def in_two_parts(array, tile):
    fetch(array.at[:4], tile.at[:4])
    fetch(array.at[4:], tile.at[4:])


def from_registers(array, tile):
    put(tile, array[...])


@pytest.mark.parametrize(
    ("fill", "shape", "columns", "dtype", "swizzle", "is_operand"),
    [
        (whole, (ROWS, 48), 48, "float8_e4m3fn", None, True),
        (from_a_window, (ROWS, 27), 24, "float16", None, False),
        (from_a_window, (131, 12), 12, "float32", None, False),
        (from_a_window, (131, 32), 32, "float16", 64, False),
        (in_two_parts, (ROWS, 32), 32, "float16", None, False),
        (in_two_parts, (ROWS, 32), 32, "float16", None, True),
        (from_registers, (ROWS, 24), 24, "float16", None, False),
    ],
)
def test_the_data_reaches_tmem(fill, shape, columns, dtype, swizzle, is_operand):
    def body(array, out, product, tile, kept, acc, other, done):
        fill(array, tile)
        plgpu.async_copy_smem_to_tmem(tile, kept)
        plgpu.tcgen05_commit_arrive(done)
        plgpu.barrier_wait(done)
        store(out, plgpu.async_load_tmem(kept).astype(jnp.float32))
        if is_operand:
            store(product, plgpu.async_load_tmem(tcgen05(acc, fetch(array, other), tile.T)))
        plgpu.wait_load_tmem()

    values = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    array, block, found = values.astype(jnp.dtype(dtype)), (ROWS, columns), []
    scratch = (
        smem(block, dtype, swizzle),
        tmem(block, dtype, packed=dtype != "float32"),
        tmem((ROWS, ROWS)),
        smem(block, dtype),
        plgpu.Barrier(orders_tensor_core=True),
    )
    outs = [np.zeros(each, np.float32) for each in (block, (ROWS, ROWS))]
    case = launch(body, [array], outs, *scratch)
    out, product = case.simulate(array, legalize=True, on_diagnostic=found.append)
    np.testing.assert_array_equal(out, values[-ROWS:, -columns:])
    if is_operand:
        np.testing.assert_array_equal(product, values @ values.T)
    assert {d.severity for d in found if d.rule != "unwritten-output"} == {"remark"}
