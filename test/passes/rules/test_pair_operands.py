"""A collective MMA is reported just where the second block's view is not the one that is used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import Case, array, compiler_params, line_of


def paired(slot_of=lambda block, pair: 0, columns_of=lambda block: 0, only_first=False, lane=False):
    """Each block keeps its half of B in a slot, and its result in some columns, of its choice."""

    def body(a, b, out, a_smem, b_smem, acc, loaded, ready, done):
        block, pair = jax.lax.axis_index("block"), jax.lax.axis_index("pair")
        half, result = b_smem.at[slot_of(block, pair)], acc.at[:, pl.ds(columns_of(block), 32)]
        plgpu.copy_gmem_to_smem(a.at[block], a_smem, loaded)
        plgpu.copy_gmem_to_smem(b.at[block], half, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.barrier_arrive(ready)
        plgpu.barrier_wait(ready)

        def multiply():
            rhs = b_smem.at[block] if only_first else half
            plgpu.tcgen05_mma(result, a_smem, rhs, done, accumulate=False, collective_axis="block")

        pl.when(block == 0)(multiply) if only_first else multiply()
        plgpu.barrier_wait(done)
        plgpu.store(out.at[pair, block], plgpu.async_load_tmem(result), optimized=False)
        plgpu.wait_load_tmem()

    tiles = (plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(32))
    kernel = plgpu.kernel(
        body,
        out_type=array((2, 2, 128, 32), "float32"),
        scratch_types=[
            plgpu.SMEM((128, 16), jnp.float16, transforms=tiles),
            plgpu.SMEM((2, 16, 16), jnp.float16, transforms=tiles),
            plgpu.TMEM((128, 64), jnp.float32, collective=True),
            plgpu.Barrier(num_arrivals=2),
            plgpu.ClusterBarrier(collective_axes=("block",)),
            plgpu.Barrier(orders_tensor_core=True),
        ],
        grid=(2,),
        grid_names=("pair",),
        cluster=(2,),
        cluster_names=("block",),
        compiler_params=compiler_params(lane),
    )
    shapes = (2, 128, 16), (2, 16, 16)

    def example(rng):
        a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in shapes)
        return (a, b), np.stack([a.astype(np.float32) @ np.hstack(b)] * 2)

    return Case(kernel, tuple(array(shape, "float16") for shape in shapes), example=example)


@pytest.mark.parametrize(
    ("case", "starts"),
    [
        (paired(slot_of=lambda block, pair: block), "0 there and 1 in the second"),
        (paired(slot_of=lambda block, pair: 1 - block, lane=True), "1 there and 0 in the second"),
        (paired(columns_of=lambda block: 32 * block), "0 there and 32 in the second"),
    ],
)
def test_a_view_that_differs_between_the_blocks(case, starts):
    [error] = case.check().diagnostics
    assert (error.rule, error.file, error.line) == ("mma-pair-operands", *line_of(paired, "_mma("))
    assert starts in error.message
    inputs, expected = case.example(np.random.default_rng(0))
    actual = case.simulate(*inputs, rules={"mma-pair-operands": "off"}, checks=False)
    assert not np.array_equal(actual, expected)


@pytest.mark.parametrize(
    "case",
    [
        paired(slot_of=lambda block, pair: pair),
        paired(slot_of=lambda block, pair: (2 * pair + block) // 2),
        paired(only_first=True),
    ],
)
def test_a_view_that_both_blocks_share_or_only_the_first_names(case):
    assert case.assert_simulates_right() == []
