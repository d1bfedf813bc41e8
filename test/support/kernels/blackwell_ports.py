"""Kernels that are written for Blackwell's TMEM, to be run on other GPUs."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, compiler_params, swizzled
from support.kernels.blocks import fetch, smem, tcgen05, tmem

M, N, K, STAGES, STEPS = 128, 32, 32, 2, 4
DONE = plgpu.Barrier(orders_tensor_core=True)


def _case(body, shapes, reference, *scratch, dtype="float16", params=None, **options):
    args = tuple(array(shape, dtype) for shape in shapes)

    def example(rng):
        inputs = [examples.small_integers(rng, x.shape, x.dtype, 1) for x in args]
        return inputs, reference(*map(examples.wide, inputs))

    def kernel(*arrays):
        return plgpu.kernel(
            body,
            out_type=array(example(np.random.default_rng(0))[1].shape, "float32"),
            scratch_types=[s() if isinstance(s, functools.partial) else s for s in scratch],
            compiler_params=params or compiler_params(),
            **options,
        )(*arrays)

    return Case(kernel, args, HOPPER, example)


def _read(ref, **options):
    value = plgpu.async_load_tmem(ref, **options)
    plgpu.wait_load_tmem()
    return value


def _write(ref, value):
    plgpu.async_store_tmem(ref, value)
    plgpu.commit_tmem()


def specialized(roles="two warps", tiles=1, lane=False, auto_barriers=True, inside=None):
    """One team copies and one multiplies, as in JAX's tutorial. Each tile has a stage of TMEM.

    `inside(warp, done)` runs last in the `warp_map`.
    """

    def body(a, b, out, a_smem, b_smem, acc, full, free, done):
        def copy(tile, i):
            slot, columns = lax.rem(i, STAGES), pl.ds(i * K, K)
            pl.when((i >= STAGES) | (tile > 0))(lambda: plgpu.barrier_wait(free.at[slot]))
            plgpu.copy_gmem_to_smem(
                a.at[pl.ds(tile * M, M), columns], a_smem.at[slot], full.at[slot]
            )
            plgpu.copy_gmem_to_smem(b.at[columns], b_smem.at[slot], full.at[slot])

        def multiply(tile, i):
            slot = lax.rem(i, STAGES)
            plgpu.barrier_wait(full.at[slot])
            plgpu.tcgen05_mma(
                stage(tile), a_smem.at[slot], b_smem.at[slot], free.at[slot], accumulate=i > 0
            )
            pl.when(i == STEPS - 1)(lambda: plgpu.tcgen05_commit_arrive(done))

        def stage(tile):
            return acc.at[:, pl.ds(lax.rem(tile, 2) * N, N)] if tiles > 1 else acc

        def all_steps(tile, *actions):
            return lambda: pl.loop(0, STEPS)(lambda i: [action(tile, i) for action in actions][-1])

        def one_tile(tile):
            own = lax.axis_index("wg")

            def in_warps(warp):
                if roles == "one warp":
                    pl.when(warp == 2)(all_steps(tile, copy, multiply))
                    return
                pl.when(warp == 0)(all_steps(tile, copy))
                pl.when(warp == 1)(all_steps(tile, multiply))
                if inside:
                    inside(warp, done)

            if roles == "two warpgroups":
                pl.when(own == 0)(all_steps(tile, copy))
                pl.when(own == 1)(all_steps(tile, multiply))
            else:
                pl.when(warpgroups == 1 or own == 0)(lambda: plgpu.warp_map(in_warps))

            @pl.when(own == warpgroups - 1)
            def _():
                plgpu.barrier_wait(done)
                out[pl.ds(tile * M, M)] = _read(stage(tile))

        (pl.loop(0, tiles) if tiles > 1 else lambda run: run(0))(one_tile)

    warpgroups = 1 + (roles in ("two warpgroups", "another reads"))
    return _case(
        body,
        [(tiles * M, STEPS * K), (STEPS * K, N)],
        np.matmul,
        *(smem((STAGES, *shape), swizzle=64) for shape in ((M, K), (K, N))),
        tmem((M, N * min(tiles, 2))),
        plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        plgpu.Barrier(num_barriers=STAGES, orders_tensor_core=True),
        DONE,
        params=compiler_params(lane, auto_barriers),
        num_threads=warpgroups,
        thread_name="wg",
    )


def one_product(epilogue, reference=lambda x: x, *scratch, m=M, n=N, dtype="float16", **options):
    """`epilogue(acc, out, *scratch)` stores the result."""

    def body(a, b, out, a_smem, b_smem, acc, *others):
        epilogue(tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T), out, *others)

    operands = smem((m, K), dtype), smem((n, K), dtype)
    acc = tmem((m, n), "int32" if "int" in dtype else "float32")
    product = lambda a, b: reference(a @ b.T)  # noqa: E731
    return _case(body, [(m, K), (n, K)], product, *operands, acc, *scratch, dtype=dtype, **options)


def plain(**options):
    def store(acc, out):
        plgpu.store(out, _read(acc).astype(jnp.float32), optimized=False)

    return one_product(store, **options)


def stated_layout(layout):
    def store(acc, out):
        plgpu.store(out, _read(acc, layout=layout), optimized=False)

    return one_product(store)


def in_chunks(width=8):
    def store(acc, out):
        @pl.loop(0, N // width)
        def _(i):
            out[:, pl.ds(i * width, width)] = _read(acc.at[:, pl.ds(i * width, width)])

    return one_product(store)


def from_any_column(is_hinted):
    def store(acc, out):
        def chunk(i):
            out[...] = _read(acc.at[:, pl.ds(pl.multiple_of(i, 8) if is_hinted else i, 8)])
            return i + 8

        lax.while_loop(lambda i: i * i < 100, chunk, 0)

    return one_product(store, lambda x: x[:, 8:16], n=128)


def reduces_as_it_loads(reduce):
    def store(acc, out):
        value, reduced = _read(acc, reduce=reduce)
        out[...] = value - lax.broadcast_in_dim(reduced, value.shape, [0])

    def reference(x):
        return x - getattr(np, reduce[-3:])(np.abs(x) if "abs" in reduce else x, 1, keepdims=True)

    return one_product(store, reference)


def attention(reads_scores_as_weights=False):
    """The weights take the place of the scores in a union, and the output is rescaled in TMEM."""

    def body(q, k, v, out, q_smem, k_smem, v_smem, union, acc, done):
        scores, weights = union
        fetch(q, q_smem)

        @pl.loop(0, STEPS)
        def _(i):
            rows = pl.ds(i * N, N)
            logits = _read(tcgen05(scores, q_smem, fetch(k.at[rows], k_smem).T))
            if not reads_scores_as_weights:
                _write(weights, jnp.clip(logits, -2, 2).astype(jnp.float16))
            pl.when(i > 0)(lambda: _write(acc, _read(acc) / 2))
            plgpu.tcgen05_mma(acc, weights, fetch(v.at[rows], v_smem), done, accumulate=i > 0)
            plgpu.barrier_wait(done)

        out[...] = _read(acc)

    def reference(q, k, v):
        halved = np.repeat(0.5 ** np.arange(STEPS)[::-1], N)
        return np.clip(q @ k.T, -2, 2) * halved @ v

    union = plgpu.RefUnion(tmem((M, N))(), tmem((M, N), "float16", packed=True)())
    tiles = smem((M, K)), smem((N, K)), smem((N, K))
    return _case(
        body, [(M, K), *[(STEPS * N, K)] * 2], reference, *tiles, union, tmem((M, K)), DONE
    )


def lhs_copied_to_tmem():
    def body(a, b, out, a_smem, b_smem, lhs, acc):
        plgpu.async_copy_smem_to_tmem(fetch(a, a_smem), lhs)
        out[...] = _read(tcgen05(acc, lhs, fetch(b, b_smem)))

    a_smem = plgpu.SMEM((M, K), jnp.float16, transforms=swizzled(64, "float16"))
    in_tmem = tmem((M, K), "float16", packed=True), tmem((M, N))
    return _case(body, [(M, K), (K, N)], np.matmul, a_smem, smem((K, N)), *in_tmem)


def among_warpgroups(count, n):
    """Only the first of them works."""

    def body(a, b, out, a_smem, b_smem, acc, done):
        @pl.when(lax.axis_index("wg") == 0)
        def _():
            plgpu.copy_gmem_to_smem(a, a_smem, done)
            plgpu.barrier_wait(done)
            plgpu.copy_gmem_to_smem(b, b_smem, done)
            plgpu.barrier_wait(done)
            plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)
            plgpu.barrier_wait(done)
            out[...] = _read(acc)

    scratch = smem((64, K)), smem((K, n)), tmem((64, n)), DONE
    return _case(body, [(64, K), (K, n)], np.matmul, *scratch, num_threads=count, thread_name="wg")


def without_an_mma():
    def body(x, out, total):
        _write(total, jnp.zeros(total.shape, jnp.float32))
        pl.loop(0, 3)(lambda i: _write(total, _read(total) + plgpu.load(x.at[i], optimized=False)))
        out[...] = _read(total)

    return _case(body, [(3, M, N)], lambda x: x.sum(0), tmem((M, N)), dtype="float32")


def steps_from_the_data(steps):
    """With no step, the accumulator keeps what it had."""

    def body(a, b, out, a_smem, b_smem, acc, done):
        fetch(a, a_smem), fetch(b, b_smem)
        _write(acc, jnp.ones((M, N), jnp.float32))

        @pl.loop(
            0, jnp.minimum(jnp.abs(a[0, 0].astype(jnp.float32)) + steps, steps).astype(jnp.int32)
        )
        def _(i):
            plgpu.tcgen05_mma(acc, a_smem, b_smem, accumulate=i > 0)

        plgpu.tcgen05_commit_arrive(done)
        plgpu.barrier_wait(done)
        out[...] = _read(acc)

    def reference(a, b):
        return steps * a @ b + (steps == 0)

    return _case(body, [(M, K), (K, N)], reference, smem((M, K)), smem((K, N)), tmem((M, N)), DONE)


def restarts(period):
    """Each MMA runs on into the next step, and every `period` steps the sum starts afresh."""

    def body(a, b, out, a_smem, b_smem, acc, done):
        fetch(a, a_smem), fetch(b, b_smem)
        plgpu.barrier_arrive(done.at[1])

        @pl.loop(0, 5)
        def _(i):
            plgpu.tcgen05_mma(acc, a_smem, b_smem, done.at[i & 1], accumulate=i % period > 0)
            plgpu.barrier_wait(done.at[(i - 1) & 1])

        plgpu.barrier_wait(done.at[0])
        out[...] = _read(acc)

    done = plgpu.Barrier(num_barriers=2, orders_tensor_core=True)
    scratch = smem((M, K)), smem((K, N)), tmem((M, N)), done
    return _case(body, [(M, K), (K, N)], lambda a, b: (4 % period + 1) * a @ b, *scratch)
