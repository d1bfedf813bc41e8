"""Pallas kernels that copy, reduce and synchronize, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import Case, array, compiler_params, swizzled

both_semantics = pytest.mark.parametrize("lane", [False, True], ids=["warpgroup", "lane"])


def simulate(body, out, *arrays, lane=False, **options):
    out_type = array(out.shape, out.dtype)
    kernel = plgpu.kernel(body, out_type=out_type, compiler_params=compiler_params(lane), **options)
    return Case(kernel, ()).simulate(*arrays)


def numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-6, 7, shape).astype(jnp.dtype(dtype))


def staging(shape, dtype, swizzle=None):
    return [
        plgpu.SMEM(shape, jnp.dtype(dtype), transforms=swizzled(swizzle, dtype)),
        plgpu.Barrier(),
    ]


def fetch(source, smem, barrier, **options):
    plgpu.copy_gmem_to_smem(source, smem, barrier, **options)
    plgpu.barrier_wait(barrier)


def send(smem, destination, **options):
    plgpu.copy_smem_to_gmem(smem, destination, **options)
    plgpu.wait_smem_to_gmem(0)


@both_semantics
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_threads_find_what_tma_swizzled(swizzle, lane):
    def body(x, out, smem, barrier):
        fetch(x.at[1, 64:, 64:], smem, barrier)
        smem[...] = plgpu.load(smem, layout=plgpu.Layout.WGMMA) + plgpu.load(
            x.at[0, :64, :128], layout=plgpu.Layout.WGMMA, optimized=False
        )
        plgpu.commit_smem()
        send(smem, out)

    x = numbers((2, 128, 192), "float16")
    wanted, scratch = x[1, 64:, 64:] + x[0, :64, :128], staging((64, 128), "float16", swizzle)
    np.testing.assert_array_equal(
        simulate(body, wanted, x, lane=lane, scratch_types=scratch), wanted
    )


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn", "int8", "float32"])
def test_windows_may_hang_over_the_edges(dtype):
    def body(x, out, smem, barrier):
        window = pl.ds(jax.lax.axis_index("i") * 16, 16), pl.ds(jax.lax.axis_index("j") * 64, 64)
        fetch(x.at[window], smem, barrier)
        send(smem, out.at[window])

    x, wanted = numbers((20, 96), dtype), np.zeros((40, 160), jnp.dtype(dtype))
    wanted[:20, :96] = x
    grid = {"grid": (3, 3), "grid_names": ("i", "j")}
    out = simulate(body, wanted, x, scratch_types=staging((16, 64), dtype), **grid)
    np.testing.assert_array_equal(out.astype(np.float32), wanted.astype(np.float32))


@both_semantics
def test_a_multicast_fills_every_block(lane):
    def body(x, out, smem, barrier):
        fetch(x.at[jax.lax.axis_index("row")], smem, barrier, collective_axes="column")
        send(smem, out.at[jax.lax.axis_index("row"), jax.lax.axis_index("column")])

    x = numbers((2, 32, 64), "float32")
    wanted = np.stack([x, x], axis=1)
    cluster = {"cluster": (2, 2), "cluster_names": ("row", "column")}
    scratch = staging((32, 64), "float32", 128)
    out = simulate(body, wanted, x, lane=lane, scratch_types=scratch, **cluster)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(
    ("operation", "dtype", "function"),
    [("add", "bfloat16", np.add), ("smin", "int32", np.minimum), ("umax", "uint32", np.maximum)],
)
def test_a_store_can_reduce(operation, dtype, function):
    def body(x, out, smem, barrier):
        for i in range(2):
            fetch(x.at[i], smem, barrier)
            send(smem, out, reduction_op=operation if i else None)

    x = numbers((2, 16, 64), dtype)
    out = simulate(body, x[0], x, scratch_types=staging((16, 64), dtype))
    np.testing.assert_array_equal(out, function(*x))


@both_semantics
def test_rows_are_gathered_and_scattered(lane):
    def body(x, sources, targets, out, smem, barrier):
        rows = [
            plgpu.load(ref, layout=plgpu.Layout.TMA_INDICES, optimized=False)
            for ref in (sources, targets)
        ]
        fetch(x.at[rows[0], 64:], smem, barrier)
        send(smem, out.at[rows[1], :])

    x, rng = numbers((96, 128), "int32"), np.random.default_rng(0)
    sources, targets = rng.integers(0, 96, 64, np.uint32), rng.permutation(64).astype(np.uint32)
    wanted, scratch = x[sources, 64:][np.argsort(targets)], staging((64, 64), "int32", 128)
    out = simulate(body, wanted, x, sources, targets, lane=lane, scratch_types=scratch)
    np.testing.assert_array_equal(out, wanted)


def test_an_im2col_view_gives_windows_of_the_padded_images():
    padding = (1, 0), (2, 1)

    def body(x, out, smem, barrier):
        view = plgpu.im2col_ref(x, window_shape=(2, 3), padding=padding)
        fetch(view.at[9:73, 1, 2, :], smem, barrier)
        send(smem, out)

    x = numbers((3, 5, 6, 32), "float16")
    wanted = np.pad(x, ((0, 0), *padding, (0, 0)))[:, 1:, 2:].reshape(-1, 32)[9:73]
    out = simulate(body, wanted, x, scratch_types=staging((64, 32), "float16", 64))
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_blocks_accumulate_once_the_last_has_cleared_the_sum(dtype):
    def body(x, out):
        block, cleared = jax.lax.axis_index("block"), pl.get_global(plgpu.SemaphoreType.REGULAR)

        @pl.when(block == 2)
        def _():
            out[...] = jnp.zeros(out.shape, out.dtype)
            pl.semaphore_signal(cleared, 3)

        pl.semaphore_wait(cleared)
        value = plgpu.load(x.at[block], layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.atomic_add(out, value, optimized=False)

    x = numbers((3, 64, 16), dtype)
    out = simulate(body, x[0], x, grid=(3,), grid_names=("block",))
    np.testing.assert_array_equal(out, x.sum(axis=0))


def test_dynamic_scheduling_hands_later_work_to_the_first_wave():
    def body(out, _):
        block = jax.lax.axis_index("block")

        @plgpu.dynamic_scheduling_loop(("block",))
        def _(step):
            out[step.index] = block

    sms, one_per_sm = 148, [plgpu.SMEM((200 * 1024,), jnp.int8)]
    grid = {"grid": (sms + 12,), "grid_names": ("block",)}
    out = simulate(body, np.zeros(sms + 12, np.int32), scratch_types=one_per_sm, **grid)
    np.testing.assert_array_equal(out[:sms], np.arange(sms))
    assert set(out[sms:]) <= set(range(sms))
