"""Kernels that go on computing with the result of an MMA of an odd shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params

OPS = ("wgmma", "tcgen05", "mma")


def load(ref, **options):
    return plgpu.load(ref, optimized=False, **options)


def store(ref, value):
    plgpu.store(ref, value, optimized=False)


def multiply(op, lhs, b):
    """`lhs @ b.T`, inside a kernel. `b` is in GMEM, and `lhs` is too, or is a value."""
    (m, k), n, is_value = lhs.shape, b.shape[0], isinstance(lhs, jax.Array)
    if op == "mma":
        lhs = lhs if is_value else load(lhs)
        return plgpu.mma(jnp.zeros((m, n), jnp.float32), lhs, load(b.T))

    def fill(smem, value):
        store(smem, value)
        plgpu.commit_smem()
        return smem

    def on_hopper(a_smem, b_smem, acc):
        plgpu.wgmma(acc, lhs if is_value else fill(a_smem, load(lhs)), fill(b_smem, load(b)).T)
        return acc[...]

    def on_blackwell(a_smem, b_smem, acc, done):
        a = fill(a_smem, lhs if is_value else load(lhs))
        plgpu.tcgen05_mma(acc, a, fill(b_smem, load(b)).T, done, accumulate=False)
        plgpu.barrier_wait(done)
        return plgpu.async_load_tmem(acc)

    tiles = plgpu.SMEM((m, k), b.dtype), plgpu.SMEM((n, k), b.dtype)
    if op == "wgmma":
        tiles = tiles[is_value:]
        body = (lambda *refs: on_hopper(None, *refs)) if is_value else on_hopper
        return pl.run_scoped(
            lambda *t: pl.run_scoped(lambda acc: body(*t, acc), plgpu.ACC((m, n), jnp.float32)),
            *tiles,
        )
    acc, done = plgpu.TMEM((m, n), jnp.float32), plgpu.Barrier(orders_tensor_core=True)
    return pl.run_scoped(on_blackwell, *tiles, acc, done)


def case(op, body, shapes, reference, tolerance=0, scratch=(), auto_barriers=True, **options):
    """`shapes` are of small integers: two float16 operands, then float32 unless they say."""
    args = tuple(
        array(shape, "float16" if i < 2 else "float32") if isinstance(shape, tuple) else shape
        for i, shape in enumerate(shapes)
    )

    def example(rng):
        inputs = [rng.integers(-3, 4, a.shape).astype(a.dtype) for a in args]
        a, b = (x.astype(np.float32) for x in inputs[:2])
        return inputs, reference(a, b, *inputs[2:])

    outputs = jax.tree.map(lambda x: array(x.shape, x.dtype), example(np.random.default_rng(0))[1])
    kernel = plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        compiler_params=compiler_params(auto_barriers=auto_barriers),
        **options,
    )
    return Case(kernel, args, BLACKWELL if op == "tcgen05" else HOPPER, example, tolerance)


def with_epilogue(op, epilogue, m=24, n=20, k=32, extras=(), **options):
    """`epilogue` takes the product and the loaded `extras`, and is its own reference."""

    def body(a, b, *refs):
        *others, out = refs
        result = epilogue(multiply(op, a, b), *map(load, others))
        if result.ndim:
            store(out, result)
        else:
            out[0] = result

    def reference(a, b, *others):
        return np.atleast_1d(epilogue(jnp.asarray(a @ b.T), *map(jnp.asarray, others)))

    return case(op, body, [(m, k), (n, k), *extras], reference, **options)


def attention(op, rows, keys, head, **options):
    def softmax(scores):
        weights = jnp.exp(scores / 16 - rows_of(scores.max(axis=1) / 16, scores))
        return weights / rows_of(weights.sum(axis=1), scores)

    def body(q, k, v, out):
        store(out, multiply(op, softmax(multiply(op, q, k)).astype(jnp.float16), v))

    def reference(q, k, v):
        return np.asarray(softmax(q @ k.T) @ v.T.astype(np.float32))

    shapes = (rows, head), (keys, head), array((head, keys), "float16")
    return case(op, body, shapes, reference, tolerance=2e-3, **options)


def rows_of(column, like):
    return jax.lax.broadcast_in_dim(column, like.shape, [0])


def columns_of(row, like):
    return jax.lax.broadcast_in_dim(row, like.shape, [1])


def iota(like, dim):
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, dim)
