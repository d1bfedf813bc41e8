"""The production kernels that ship inside JAX, at production sizes."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import (
    attention_mgpu,
    blackwell_matmul_mgpu,
    blackwell_ragged_dot_mgpu,
    hopper_matmul_mgpu,
    hopper_mixed_type_matmul_mgpu,
    ragged_dot_mgpu,
    transposed_ragged_dot_mgpu,
)

from support.case import BLACKWELL, HOPPER, Case, array

M, N, K, GROUPS = 4096, 8192, 4096, 16
LHS, RHS = array((M, K), "float16"), array((K, N), "float16")
GROUP_SIZES = array((GROUPS,), "int32")
HEADS = array((1, 4096, 16, 128), "float16")
TILES = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "grid_tile_width": 8}
BLOCKS = {
    "block_m": 128,
    "block_n": 128,
    "block_k": 64,
    "max_concurrent_steps": 4,
    "grid_block_n": 4,
}


def blackwell_matmul(collective):
    config = blackwell_matmul_mgpu.TuningConfig(
        **TILES, max_concurrent_steps=6, collective=collective, epilogue_tile_n=32
    )
    return Case(partial(blackwell_matmul_mgpu.matmul_kernel, config=config), (LHS, RHS), BLACKWELL)


def blackwell_ragged_dot():
    minor = blackwell_matmul_mgpu.MatmulDimension.N
    config = blackwell_ragged_dot_mgpu.TuningConfig(
        **TILES, max_concurrent_steps=4, collective=True, grid_minor_dim=minor
    )
    fn = partial(blackwell_ragged_dot_mgpu.ragged_dot_kernel, config=config)
    return Case(fn, (LHS, array((GROUPS, K, N), "float16"), GROUP_SIZES), BLACKWELL)


def hopper_matmul(cluster):
    axis = hopper_matmul_mgpu.MatmulDimension.M if cluster else None
    config = hopper_matmul_mgpu.TuningConfig(
        **TILES, max_concurrent_steps=4, cluster_dimension=axis
    )
    return Case(lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config), (LHS, RHS), HOPPER)


def mixed_type_matmul():
    module = hopper_mixed_type_matmul_mgpu
    config = module.TuningConfig(**TILES, max_concurrent_steps=4)
    fn = partial(module.mixed_matmul_kernel, out_dtype=jnp.bfloat16, config=config)
    return Case(fn, (array((M, K), "int8"), array((K, N), "bfloat16")), HOPPER)


def attention(fn=attention_mgpu.attention, **options):
    config = attention_mgpu.TuningConfig(
        block_q=64, block_kv=128, max_concurrent_steps=2, **options
    )
    return Case(partial(fn, config=config), (HEADS,) * 3, HOPPER)


def attention_backward():
    """Three kernels: the forward pass, dq, and dk with dv."""
    blocks = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    forward = attention(compute_wgs_bwd=2, **blocks).fn
    return Case(lambda q, k, v, do: jax.vjp(forward, q, k, v)[1](do), (HEADS,) * 4, HOPPER)


def ragged(kernel, lhs, rhs, **options):
    def fn(lhs, rhs, sizes):
        return kernel(lhs, rhs, group_sizes=sizes, **BLOCKS, **options)

    return Case(fn, (array(lhs, "float16"), array(rhs, "float16"), GROUP_SIZES), HOPPER)


CASES = {
    "blackwell_matmul": blackwell_matmul(collective=False),
    "blackwell_matmul_collective": blackwell_matmul(collective=True),
    "blackwell_ragged_dot": blackwell_ragged_dot(),
    "hopper_matmul": hopper_matmul(cluster=False),
    "hopper_matmul_cluster": hopper_matmul(cluster=True),
    "hopper_mixed_type_matmul": mixed_type_matmul(),
    "attention": attention(),
    "attention_causal": attention(causal=True),
    "attention_pipelined": attention(attention_mgpu.attention_with_pipeline_emitter),
    "attention_backward": attention_backward(),
    "ragged_dot": ragged(ragged_dot_mgpu.ragged_dot, (M, K), (GROUPS, K, N)),
    "ragged_dot_transposed_rhs": ragged(
        ragged_dot_mgpu.ragged_dot, (M, K), (GROUPS, N, K), transpose_rhs=True
    ),
    "transposed_ragged_dot": ragged(
        transposed_ragged_dot_mgpu.transposed_ragged_dot, (16384, 2048), (16384, 2048)
    ),
}
