"""Kernels whose padding has no place, until some of their data passes through SMEM."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, array
from support.kernels.blocks import PAIR, fetch, launch, meet, put, smem, tcgen05, tmem, wgmma
from support.kernels.padded_values import load, store
from support.kernels.side_operands import MXFP8
from support.kernels.tensor_memory import read, with_reference

BOTH = plgpu.ClusterBarrier(collective_axes=("pair",), orders_tensor_core=True)


def write(ref, value):
    plgpu.async_store_tmem(ref, value)
    plgpu.commit_tmem()
    return ref


def pair_multiplies_again(m, n, transposed=False, steps=1, k=32, width=32):
    """The result of a collective MMA is the next one's LHS, in SMEM."""
    rows, depth = (n, m) if transposed else (m, n)

    def body(a, b, c, out, a_smem, b_smem, c_smem, first, lhs, second, both):
        me = lax.axis_index("pair")

        @pl.loop(0, steps)
        def _(i):
            fetch(a.at[i, me], a_smem), fetch(b.at[me], b_smem), put(c_smem, load(c.at[me]))
            meet(both)
            value = read(tcgen05(first, a_smem, b_smem.T, collective_axis="pair"))
            put(lhs, (value + 1).astype(jnp.float16))
            meet(both)
            operand = lhs.T if transposed else lhs
            store(out.at[i, me], read(tcgen05(second, operand, c_smem.T, collective_axis="pair")))
            meet(both)

    def reference(a, b, c):
        first = a @ b.reshape(n, k).T + 1
        return (first.swapaxes(2, 3) if transposed else first) @ np.vstack(c).T

    tiles = (m, k), (n // 2, k), (width // 2, depth)
    scratch = (
        *map(smem, tiles),
        tmem((m, n), collective=True),
        smem((m, n)),
        tmem((rows, width), collective=True),
        BOTH,
    )
    inputs = [(steps, 2, m, k), *((2, *tile) for tile in tiles[1:])]
    return with_reference(
        launch(body, inputs, (steps, 2, rows, width), *scratch, **PAIR), reference
    )


def stages_as_many_as_rows():
    def body(a, b, out, a_smem, b_smem):
        sums = wgmma(fetch(a, a_smem).at[0], fetch(b, b_smem).T).sum(axis=1)
        store(out, sums + load(a_smem).astype(jnp.float32).sum(axis=(1, 2)))

    tiles = (4, 4, 16), (8, 16)
    case = launch(body, tiles, (4,), *map(smem, tiles), arch=HOPPER)
    return with_reference(case, lambda a, b: (a[0] @ b.T).sum(axis=1) + a.sum(axis=(1, 2)))


def accumulator_is_the_next_lhs(m, n, dtype="float32", steps=2, in_a_warp=False):
    def body(a, b, c, out, a_smem, b_smem, c_smem, first, second, done):
        put(b_smem, load(b)), put(c_smem, load(c))

        @pl.loop(0, steps)
        def _(i):
            def multiply():
                plgpu.tcgen05_mma(second, first, c_smem.T, done, accumulate=i > 0)

            tcgen05(first, fetch(a.at[i], a_smem), b_smem.T)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(multiply)) if in_a_warp else multiply()
            plgpu.barrier_wait(done)

        store(out, read(second))

    scratch = (
        *(smem((m, 16)), smem((n, 16)), smem((16, n), dtype)),
        *(tmem((m, n), dtype, packed=False), tmem((m, 16))),
        plgpu.Barrier(orders_tensor_core=True),
    )
    case = launch(body, [(steps, m, 16), (n, 16), array((16, n), dtype)], (m, 16), *scratch)
    return with_reference(case, lambda a, b, c: a.sum(axis=0) @ b.T @ c.T)


def sides_from_registers(m, n, k, types=MXFP8, sparse=False, steps=2):
    """The kernel stores its scales, and its metadata as one index for each element of the LHS."""
    dtype, scale, block = types
    block, layouts = block * (1 + sparse), plgpu.TMEMLayout
    sides = {"a_sparse_metadata": array((m, k // 2), "int32")} if sparse else {}
    if scale:
        columns = math.ceil(k / block)
        sides |= {"a_scale": array((m, columns), scale), "b_scale": array((n, columns), scale)}
    tiles = array((m, k // (1 + sparse)), dtype), array((n, k), dtype)

    def body(a, b, *refs):
        arrays, (out, a_smem, b_smem, acc, *in_tmem) = refs[: len(sides)], refs[len(sides) :]
        fetch(a, a_smem), fetch(b, b_smem)

        @pl.loop(0, steps)
        def _(i):
            for source, side in zip(arrays, in_tmem, strict=True):
                write(side, load(source.at[i]).astype(side.dtype))
            tcgen05(acc, a_smem, b_smem.T, **dict(zip(sides, in_tmem, strict=True)))
            store(out.at[i], read(acc))

    def example(rng):
        inputs = examples.like(rng, *tiles)
        lhs, rhs = (np.stack([examples.wide(each)] * steps) for each in inputs)
        if sparse:
            positions = np.sort(rng.random((steps, m, k // 4, 4)).argsort()[..., :2])
            kept, lhs = lhs.reshape(positions.shape), np.zeros((steps, m, k // 4, 4))
            np.put_along_axis(lhs, positions, kept, axis=-1)
            lhs = lhs.reshape(steps, m, k)
            inputs.append(positions.reshape(steps, m, -1).astype(np.int32))
        for operand in (lhs, rhs) if scale else ():
            scales = 2.0 ** rng.integers(-1, 2, (*operand.shape[:2], columns))
            operand *= scales.repeat(block, axis=2)[..., :k]
            inputs.append(scales.astype(jnp.dtype(scale)))
        return inputs, lhs @ rhs.swapaxes(1, 2)

    in_tmem = (
        tmem(side.shape, scale, layout=layouts.SCALES_LAYOUT)
        if name.endswith("scale")
        else tmem(side.shape, "uint2", layout=layouts.SPARSE_METADATA_LAYOUT)
        for name, side in sides.items()
    )
    inputs = [*tiles, *(array((steps, *side.shape), side.dtype) for side in sides.values())]
    scratch = *(smem(tile.shape, dtype) for tile in tiles), tmem((m, n)), *in_tmem
    return dataclasses.replace(launch(body, inputs, (steps, m, n), *scratch), example=example)


def window_at_any_column(m, n, width, start):
    """Zeroes `width` columns from a start that depends on the data."""

    def body(a, b, first, out, a_smem, b_smem, acc):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)
        write(acc.at[:, pl.ds(first[0], width)], jnp.zeros((m, width), jnp.float32))
        store(out, read(acc))

    def example(rng):
        a, b = examples.like(rng, *case.args[:2])
        product = examples.wide(a) @ examples.wide(b).T
        product[:, start : start + width] = 0
        return [a, b, np.int32([start])], product

    tiles = (m, 16), (n, 16)
    case = launch(body, [*tiles, array((1,), "int32")], (m, n), *map(smem, tiles), tmem((m, n)))
    return dataclasses.replace(case, example=example)


def chunks_of_two_stages(n, width, pitch, m=24):
    """Doubles three chunks of each stage, whose `pitch` does not divide the stage."""

    def body(a, b, out, a_smem, b_smem, acc):
        fetch(a, a_smem), fetch(b, b_smem)

        @pl.loop(0, 2)
        def _(i):
            stage = tcgen05(acc.at[:, pl.ds(i * n, n)], a_smem, b_smem.at[i].T)

            @pl.loop(0, 3)
            def _(j):
                chunk = stage.at[:, pl.ds(j * pitch, width)]
                write(chunk, read(chunk) * 2)

            store(out.at[i], read(stage))

    columns, tiles = np.arange(n), ((m, 16), (2, n, 16))
    factors = 1 + (columns % pitch < width) * (columns < 3 * pitch)
    case = launch(body, tiles, (2, m, n), *map(smem, tiles), tmem((m, 2 * n)))
    return with_reference(case, lambda a, b: a @ b.swapaxes(1, 2) * factors)


def pair_starts_from_parts(m, n, edge):
    """Two stores fill the accumulator of a collective MMA, which cannot be cut between them."""

    def body(a, b, c, out, a_smem, b_smem, acc, done, both):
        me = lax.axis_index("pair")
        for columns in (slice(0, edge), slice(edge, n)):
            write(acc.at[:, columns], load(c.at[me, :, columns]))
        fetch(a.at[me], a_smem), fetch(b.at[me], b_smem), meet(both)
        plgpu.tcgen05_mma(acc, a_smem, b_smem.T, done, collective_axis="pair")
        plgpu.barrier_wait(done)
        store(out.at[me], read(acc))

    tiles = (m, 16), (n // 2, 16)
    inputs = [*((2, *tile) for tile in tiles), array((2, m, n), "float32")]
    done = plgpu.Barrier(orders_tensor_core=True)
    scratch = *map(smem, tiles), tmem((m, n), collective=True), done, BOTH
    case = launch(body, inputs, (2, m, n), *scratch, **PAIR)
    return with_reference(case, lambda a, b, c: a @ np.vstack(b).T + c)


def pair_attention(m, keys, d, steps=2):
    """Each block of a pair has `m` queries, half of the keys, and half of the values' width."""

    def body(q, k, v, out, q_smem, k_smem, v_smem, s, p, o, both):
        me, total, sums = lax.axis_index("pair"), 0, 0
        fetch(q.at[me], q_smem)
        for i in range(steps):
            fetch(k.at[i, me], k_smem), fetch(v.at[i, me], v_smem), meet(both)
            weights = jnp.exp(read(tcgen05(s, q_smem, k_smem.T, collective_axis="pair")) / 16)
            write(p, weights.astype(jnp.float16)), meet(both)
            total += read(tcgen05(o, p, v_smem, collective_axis="pair"))
            sums += weights.sum(axis=1)
        store(out.at[me], total / lax.broadcast_in_dim(sums, (m, d), (0,)))

    def reference(q, k, v):
        weights = np.exp(q @ k.reshape(-1, d).T / 16)
        return weights @ np.vstack([np.hstack(step) for step in v]) / weights.sum(2, keepdims=True)

    tiles = (m, d), (keys // 2, d), (keys, d // 2)
    scratch = (
        *map(smem, tiles),
        tmem((m, keys), collective=True),
        tmem((m, keys), "float16", packed=True, collective=True),
        tmem((m, d), collective=True),
        BOTH,
    )
    inputs = [(2, m, d), *((steps, 2, *tile) for tile in tiles[1:])]
    return with_reference(launch(body, inputs, (2, m, d), *scratch, **PAIR), reference, 2e-3)
