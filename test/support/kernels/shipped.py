"""The production kernels that ship inside JAX, at production sizes and at small ones."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.gpu import (
    attention_mgpu,
    blackwell_matmul_mgpu,
    blackwell_ragged_dot_mgpu,
    hopper_matmul_mgpu,
    hopper_mixed_type_matmul_mgpu,
    ragged_dot_mgpu,
    transposed_ragged_dot_mgpu,
)

from support import examples
from support.case import BLACKWELL, HOPPER, Case, array
from support.examples import wide

TILE_M = 128
# Attention rounds its probabilities and its results to float16.
ATTENTION_TOLERANCE = 4e-3


@dataclasses.dataclass(frozen=True)
class Sizes:
    m: int
    n: int
    k: int
    groups: int = 4
    # Batch, sequence, heads, and the size of a head.
    heads: tuple = (1, 384, 2, 128)
    # Of both operands of the transposed ragged dot.
    tall: tuple = (512, 256)
    tile_n: int = 128
    tile_k: int = 64
    # Of all matmuls but Blackwell's dense one.
    stages: int = 4
    # The keys in a step of attention's forward pass.
    block_kv: int = 128
    # The columns that an epilogue stores at a time. By default, each kernel has its own.
    epilogue_n: int | None = None
    # Gives the module to use in place of one of JAX's.
    load: Callable = lambda module: module

    @property
    def tiles(self):
        return {
            "tile_m": TILE_M,
            "tile_n": self.tile_n,
            "tile_k": self.tile_k,
            "grid_tile_width": 8,
        }

    @property
    def blocks(self):
        sizes = {"block_m": TILE_M, "block_n": self.tile_n, "block_k": self.tile_k}
        return sizes | {"max_concurrent_steps": self.stages, "grid_block_n": 4}

    def operands(self, lhs="float16", rhs="float16"):
        return array((self.m, self.k), lhs), array((self.k, self.n), rhs)


def _matmul(fn, operands, arch):
    return Case(fn, operands, arch, examples.product(*operands))


def blackwell_matmul(sizes, collective=False):
    module, columns = sizes.load(blackwell_matmul_mgpu), sizes.epilogue_n or 32
    config = module.TuningConfig(
        **sizes.tiles, max_concurrent_steps=6, collective=collective, epilogue_tile_n=columns
    )
    fn = partial(module.matmul_kernel, config=config)
    return _matmul(fn, sizes.operands(), BLACKWELL)


def hopper_matmul(sizes, cluster=False):
    module, columns = sizes.load(hopper_matmul_mgpu), sizes.epilogue_n or 64
    axis = module.MatmulDimension.M if cluster else None
    config = module.TuningConfig(
        **sizes.tiles, max_concurrent_steps=sizes.stages, cluster_dimension=axis, epi_tile_n=columns
    )
    fn = partial(module.matmul, c=None, config=config)
    return _matmul(fn, sizes.operands(), HOPPER)


def mixed_type_matmul(sizes):
    module, columns = sizes.load(hopper_mixed_type_matmul_mgpu), sizes.epilogue_n or 64
    config = module.TuningConfig(
        **sizes.tiles, max_concurrent_steps=sizes.stages, epi_tile_n=columns
    )
    fn = partial(module.mixed_matmul_kernel, out_dtype=jnp.bfloat16, config=config)
    return _matmul(fn, sizes.operands("int8", "bfloat16"), HOPPER)


def _plain_attention(q, k, v, causal=False):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    if causal:
        logits = jnp.where(jnp.tri(q.shape[1], dtype=bool), logits, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), v)


def _attention_case(fn, reference, heads, count):
    def example(rng):
        inputs = [rng.normal(0, 0.4, heads).astype(np.float16) for _ in range(count)]
        return inputs, reference(*(x.astype(np.float32) for x in inputs))

    return Case(fn, (array(heads, "float16"),) * count, HOPPER, example, ATTENTION_TOLERANCE)


def attention(sizes, name="attention", causal=False, **options):
    module = sizes.load(attention_mgpu)
    config = module.TuningConfig(
        block_q=64, block_kv=sizes.block_kv, max_concurrent_steps=2, causal=causal, **options
    )
    reference = partial(_plain_attention, causal=causal)
    return _attention_case(partial(getattr(module, name), config=config), reference, sizes.heads, 3)


def attention_backward(sizes):
    """Three kernels: the forward pass, dq, and dk with dv."""

    def gradients(forward, q, k, v, do):
        return jax.vjp(forward, q, k, v)[1](do)

    blocks = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    forward = attention(sizes, compute_wgs_bwd=2, **blocks).fn
    fn, reference = partial(gradients, forward), partial(gradients, _plain_attention)
    return _attention_case(fn, reference, sizes.heads, 4)


def _ragged_case(fn, lhs, rhs, groups, arch, reference):
    """`reference` gets the operands, and the rows of the LHS that each group has."""
    operands = array(lhs, "float16"), array(rhs, "float16")

    def example(rng):
        a, b = examples.like(rng, *operands)
        bounds = [0, *np.sort(rng.integers(0, lhs[0], groups - 1)), lhs[0]]
        rows = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        return [a, b, np.diff(bounds).astype(np.int32)], reference(wide(a), wide(b), rows)

    return Case(fn, (*operands, array((groups,), "int32")), arch, example)


def _by_group(a, b, rows):
    return np.concatenate([a[group] @ matrix for group, matrix in zip(rows, b, strict=True)])


def blackwell_ragged_dot(s):
    module, minor = s.load(blackwell_ragged_dot_mgpu), blackwell_matmul_mgpu.MatmulDimension.N
    options = {"grid_minor_dim": minor, "epilogue_tile_n": s.epilogue_n or 64}
    config = module.TuningConfig(
        **s.tiles, max_concurrent_steps=s.stages, collective=True, **options
    )
    fn = partial(module.ragged_dot_kernel, config=config)
    return _ragged_case(fn, (s.m, s.k), (s.groups, s.k, s.n), s.groups, BLACKWELL, _by_group)


def ragged_dot(s, transpose_rhs=False):
    def fn(lhs, rhs, sizes):
        options = {"group_sizes": sizes, "transpose_rhs": transpose_rhs, **s.blocks}
        return s.load(ragged_dot_mgpu).ragged_dot(lhs, rhs, **options)

    def reference(a, b, rows):
        return _by_group(a, b.mT if transpose_rhs else b, rows)

    rhs = (s.groups, s.n, s.k) if transpose_rhs else (s.groups, s.k, s.n)
    return _ragged_case(fn, (s.m, s.k), rhs, s.groups, HOPPER, reference)


def transposed_ragged_dot(s):
    def fn(lhs, rhs, sizes):
        kernel = s.load(transposed_ragged_dot_mgpu).transposed_ragged_dot
        return kernel(lhs, rhs, group_sizes=sizes, **s.blocks)

    def reference(a, b, rows):
        return np.stack([a[group].T @ b[group] for group in rows])

    rhs = s.tall[0], s.tall[1] // 128 * s.tile_n
    return _ragged_case(fn, s.tall, rhs, s.groups, HOPPER, reference)


def cases(sizes):
    return {
        "blackwell_matmul": blackwell_matmul(sizes),
        "blackwell_matmul_collective": blackwell_matmul(sizes, collective=True),
        "blackwell_ragged_dot": blackwell_ragged_dot(sizes),
        "hopper_matmul": hopper_matmul(sizes),
        "hopper_matmul_cluster": hopper_matmul(sizes, cluster=True),
        "hopper_mixed_type_matmul": mixed_type_matmul(sizes),
        "attention": attention(sizes),
        "attention_causal": attention(sizes, causal=True),
        "attention_pipelined": attention(sizes, "attention_with_pipeline_emitter"),
        "attention_backward": attention_backward(sizes),
        "ragged_dot": ragged_dot(sizes),
        "ragged_dot_transposed_rhs": ragged_dot(sizes, transpose_rhs=True),
        "transposed_ragged_dot": transposed_ragged_dot(sizes),
    }


CASES = cases(Sizes(4096, 8192, 4096, 16, (1, 4096, 16, 128), (16384, 2048)))
# K is long enough for every pipeline to reuse its stages.
SMALL = cases(Sizes(512, 512, 512))
# The same, at tiles that fit in 99 KiB.
TINY = cases(
    Sizes(
        256, 128, 128, 2, (1, 256, 1, 64), (256, 128), tile_n=64, tile_k=32, stages=3, block_kv=64
    )
)
