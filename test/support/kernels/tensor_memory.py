"""Kernels that keep several things in one buffer of TMEM, or in the same memory."""

import dataclasses
import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import array
from support.kernels.blocks import BOTH, PAIR, fetch, launch, meet, put, smem, tcgen05, tmem
from support.kernels.padded_values import load, store

TWO_WARPGROUPS = {"num_threads": 2, "thread_name": "wg"}


def with_reference(case, reference, tolerance=0):
    def example(rng):
        inputs = examples.like(rng, *case.args)
        return inputs, reference(*map(examples.wide, inputs))

    return dataclasses.replace(case, example=example, tolerance=tolerance)


def _signal(count=1):
    return plgpu.Barrier(num_barriers=count, orders_tensor_core=True)


def read(ref, **options):
    value = plgpu.async_load_tmem(ref, **options)
    plgpu.wait_load_tmem()
    return value


def _in_chunks(width, chunk, step, unrolled):
    if unrolled:
        for start in range(0, width, chunk):
            step(pl.ds(start, min(chunk, width - start)))
    else:
        pl.loop(0, width // chunk)(lambda j: step(pl.ds(j * chunk, chunk)))


def persistent(m, n, k=32, chunk=None, unrolled=True, stacked=False, tiles=3):
    """One warp multiplies into a stage, while a second warpgroup drains the other."""

    def body(a, b, out, a_smem, b_smem, acc, loaded, full, free):
        def stage(slot):
            return acc.at[slot] if stacked else acc.at[:, pl.ds(slot * n, n)]

        @pl.when(lax.axis_index("wg") == 0)
        def _():
            @plgpu.warp_map
            def _(warp):
                @pl.when(warp == 1)
                def _():
                    plgpu.copy_gmem_to_smem(a, a_smem, loaded)
                    plgpu.copy_gmem_to_smem(b, b_smem, loaded)
                    plgpu.barrier_wait(loaded)

                    @pl.loop(0, tiles)
                    def _(i):
                        slot = lax.rem(i, 2)
                        pl.when(i >= 2)(lambda: plgpu.barrier_wait(free.at[slot]))
                        operands = stage(slot), a_smem, b_smem.at[i].T, full.at[slot]
                        plgpu.tcgen05_mma(*operands, accumulate=False)

        @pl.when(lax.axis_index("wg") == 1)
        def _():
            @pl.loop(0, tiles)
            def _(i):
                slot = lax.rem(i, 2)

                def drain(columns):
                    store(out.at[i, :, columns], read(stage(slot).at[:, columns]))

                plgpu.barrier_wait(full.at[slot])
                _in_chunks(n, chunk or n, drain, unrolled)
                pl.when(i + 2 < tiles)(lambda: plgpu.barrier_arrive(free.at[slot]))

    inputs = (m, k), (tiles, n, k)
    acc, loaded = tmem((2, m, n) if stacked else (m, 2 * n)), plgpu.Barrier(num_arrivals=2)
    scratch = *map(smem, inputs), acc, loaded, _signal(2), _signal(2)
    case = launch(body, inputs, (tiles, m, n), *scratch, **TWO_WARPGROUPS)
    return with_reference(case, lambda a, b: a @ b.swapaxes(1, 2))


def paired(m, n, chunk, unrolled=True, k=32):
    """A collective MMA into each of two stages, which are read in chunks."""

    def body(a, b, out, a_smem, b_smem, acc, both):
        me = lax.axis_index("pair")
        fetch(a.at[me], a_smem), fetch(b.at[:, me], b_smem), meet(both)

        @pl.loop(0, 2)
        def _(i):
            stage = acc.at[:, pl.ds(i * n, n)]
            tcgen05(stage, a_smem, b_smem.at[i].T, collective_axis="pair")

            def drain(columns):
                store(out.at[i, me, :, columns], read(stage.at[:, columns]))

            _in_chunks(n, chunk, drain, unrolled)
            meet(both)

    scratch = smem((m, k)), smem((2, n // 2, k)), tmem((m, 2 * n), collective=True), BOTH
    case = launch(body, [(2, m, k), (2, 2, n // 2, k)], (2, 2, m, n), *scratch, **PAIR)
    return with_reference(case, lambda a, b: np.einsum("pmk,ink->ipmn", a, b.reshape(2, n, k)))


def rows_for_each_warpgroup(m, n, together=False, k=32):
    """Each warpgroup reads its own rows. With `together`, one MMA makes those of both."""

    def body(a, b, out, a_smem, b_smem, acc, loaded, done):
        me = lax.axis_index("wg")
        rows = pl.ds(me * m, m)

        @pl.when(me == 0)
        def _():
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)

        plgpu.barrier_wait(loaded)
        if together:
            multiply = lambda: plgpu.tcgen05_mma(acc, a_smem, b_smem.T, done, accumulate=False)  # noqa: E731
            pl.when(me == 0)(multiply)
        else:
            done = done.at[me]
            plgpu.tcgen05_mma(acc.at[rows], a_smem.at[rows], b_smem.T, done, accumulate=False)
        plgpu.barrier_wait(done)
        store(out.at[rows], read(acc.at[rows]))

    inputs, loaded = [(2 * m, k), (n, k)], plgpu.Barrier(num_arrivals=2)
    scratch = *map(smem, inputs), tmem((2 * m, n)), loaded, _signal(2 - together)
    case = launch(body, inputs, (2 * m, n), *scratch, **TWO_WARPGROUPS)
    return with_reference(case, lambda a, b: a @ b.T)


def lhs_in_parts(m, k, chunk, unrolled=True, dtype="float16", n=16):
    """Each of two stages of the LHS is stored in chunks of K."""

    def body(a, b, out, b_smem, lhs, acc):
        put(b_smem, load(b))

        @pl.loop(0, 2)
        def _(i):
            stage = lhs.at[:, pl.ds(i * k, k)]

            def fill(columns):
                plgpu.async_store_tmem(stage.at[:, columns], load(a.at[i, :, columns]))

            _in_chunks(k, chunk, fill, unrolled)
            plgpu.commit_tmem()
            store(out.at[i], read(tcgen05(acc, stage, b_smem.T)))

    inputs = [jnp.zeros(shape, dtype) for shape in ((2, m, k), (n, k))]
    scratch = smem((n, k), dtype), tmem((m, 2 * k), dtype, packed=True), tmem((m, n))
    return with_reference(launch(body, inputs, (2, m, n), *scratch), lambda a, b: a @ b.T)


def lhs_read_in_parts(m, k, n=16):
    """The LHS is stored at once, and an MMA takes each half of K."""

    def body(a, b, out, b_smem, lhs, acc):
        fetch(b, b_smem)
        plgpu.async_store_tmem(lhs, load(a))
        plgpu.commit_tmem()
        for i in range(2):
            store(out.at[i], read(tcgen05(acc, lhs.at[:, pl.ds(i * k, k)], b_smem.T)))

    scratch = smem((n, k)), tmem((m, 2 * k), "float16", packed=True), tmem((m, n))
    case = launch(body, [(m, 2 * k), (n, k)], (2, m, n), *scratch)
    return with_reference(case, lambda a, b: np.stack(np.hsplit(a, 2)) @ b.T)


def lhs_from_smem(m, k, n=16):
    """One warp copies the LHS on to TMEM."""

    def body(a, b, out, a_smem, b_smem, lhs, acc, done):
        def multiply():
            plgpu.async_copy_smem_to_tmem(a_smem, lhs)
            plgpu.tcgen05_mma(acc, lhs, b_smem.T, done, accumulate=False)

        fetch(a, a_smem), fetch(b, b_smem)
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(multiply))
        plgpu.barrier_wait(done)
        store(out, read(acc))

    inputs = (m, k), (n, k)
    scratch = *map(smem, inputs), tmem((m, k), "float16", packed=True), tmem((m, n)), _signal()
    return with_reference(launch(body, inputs, (m, n), *scratch), lambda a, b: a @ b.T)


def kept_in_tmem(m, n):
    """No MMA uses the buffer."""

    def body(a, out, kept):
        plgpu.async_store_tmem(kept.at[:, n:], load(a).astype(jnp.float32))
        plgpu.commit_tmem()
        store(out, read(kept.at[:, n:]))

    return with_reference(launch(body, [(m, n)], (m, n), tmem((m, 2 * n))), lambda a: a)


def side_by_side(m, widths, read_at_once=False, cleared=False, k=32):
    """An MMA for each of `widths`, into the next columns of one buffer."""
    starts = list(itertools.accumulate(widths, initial=0))
    parts = [pl.ds(start, width) for start, width in zip(starts, widths, strict=False)]

    def body(a, b, out, a_smem, acc, done, *b_smems):
        fetch(a, a_smem)
        if cleared:
            plgpu.async_store_tmem(acc, jnp.zeros(acc.shape, jnp.float32))
            plgpu.commit_tmem()
        for part, b_smem in zip(parts, b_smems, strict=True):
            rhs = fetch(b.at[part], b_smem).T
            plgpu.tcgen05_mma(acc.at[:, part], a_smem, rhs, done, accumulate=cleared)
            plgpu.barrier_wait(done)
        for part in [slice(None)] if read_at_once else parts:
            store(out.at[:, part], read(acc.at[:, part]))

    n = starts[-1]
    scratch = smem((m, k)), tmem((m, n)), _signal(), *(smem((width, k)) for width in widths)
    return with_reference(launch(body, [(m, k), (n, k)], (m, n), *scratch), lambda a, b: a @ b.T)


def rescaled(m, n, chunk, k=32):
    """Doubles the accumulator chunk by chunk, between two MMAs."""

    def body(a, b, out, a_smem, b_smem, acc, done):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)

        def double(columns):
            plgpu.async_store_tmem(acc.at[:, columns], 2 * read(acc.at[:, columns]))

        _in_chunks(n, chunk, double, unrolled=n % chunk != 0)
        plgpu.commit_tmem()
        plgpu.tcgen05_mma(acc, a_smem, b_smem.T, done)
        plgpu.barrier_wait(done)
        store(out, read(acc))

    inputs = (m, k), (n, k)
    case = launch(body, inputs, (m, n), *map(smem, inputs), tmem((m, n)), _signal())
    return with_reference(case, lambda a, b: 3 * a @ b.T)


def row_maxima(m, n, k=32):
    """A load that reduces as it loads."""

    def body(a, b, out, a_smem, b_smem, acc):
        tcgen05(acc, fetch(a, a_smem), fetch(b, b_smem).T)
        product, top = read(acc, reduce="max", layout=plgpu.Layout.TCGEN05_TMEM_NATIVE)
        store(out, product - lax.broadcast_in_dim(top, product.shape, [0]))

    inputs = (m, k), (n, k)
    case = launch(body, inputs, (m, n), *map(smem, inputs), tmem((m, n)), arch="sm_103a")
    return with_reference(case, lambda a, b: a @ b.T - (a @ b.T).max(axis=1, keepdims=True))


def attention(m, keys, head, chunk=None, unrolled=True, steps=2):
    """One warp multiplies, and a second warpgroup writes P over S. The softmax is left out."""

    def body(q, k, v, out, q_smem, k_smem, v_smem, union, o, loaded, s_full, p_full, o_full):
        s, p = union

        @pl.when(lax.axis_index("wg") == 0)
        def _():
            @plgpu.warp_map
            def _(warp):
                @pl.when(warp == 0)
                def _():
                    for source, destination in ((q, q_smem), (k, k_smem), (v, v_smem)):
                        plgpu.copy_gmem_to_smem(source, destination, loaded)
                    plgpu.barrier_wait(loaded)

                    @pl.loop(0, steps)
                    def _(j):
                        plgpu.tcgen05_mma(s, q_smem, k_smem.at[j].T, s_full, accumulate=False)
                        plgpu.barrier_wait(p_full)
                        plgpu.tcgen05_mma(o, p, v_smem.at[j], o_full, accumulate=j > 0)
                        plgpu.barrier_wait(o_full)

        @pl.when(lax.axis_index("wg") == 1)
        def _():
            def activate(columns):
                weights = jnp.maximum(read(s.at[:, columns]), 0)
                plgpu.async_store_tmem(p.at[:, columns], weights.astype(jnp.float16))

            @pl.loop(0, steps)
            def _(j):
                plgpu.barrier_wait(s_full)
                _in_chunks(keys, chunk or keys, activate, unrolled)
                plgpu.commit_tmem()
                plgpu.barrier_arrive(p_full)
                plgpu.barrier_wait(o_full)

            store(out, read(o))

    def union():
        return plgpu.RefUnion(tmem((m, keys))(), tmem((m, keys), "float16", packed=True)())

    inputs = (m, head), (steps, keys, head), (steps, keys, head)
    scratch = *map(smem, inputs), functools.partial(union), tmem((m, head))
    barriers = plgpu.Barrier(num_arrivals=3), _signal(), _signal(), _signal()
    case = launch(body, inputs, (m, head), *scratch, *barriers, **TWO_WARPGROUPS)
    return with_reference(case, lambda q, k, v: (np.maximum(q @ k.swapaxes(1, 2), 0) @ v).sum(0))


def epilogue_over_operands(m, n, k, tiles=2):
    """The stages of both operands lend their SMEM to the result, tile after tile."""

    def body(a, b, out, union, acc, loaded, done, free):
        (a_smem, b_smem), out_smem = union

        @pl.when(lax.axis_index("wg") == 0)
        def _():
            @pl.loop(0, tiles)
            def _(i):
                pl.when(i > 0)(lambda: plgpu.barrier_wait(free))
                for slot in range(2):
                    plgpu.copy_gmem_to_smem(a.at[slot], a_smem.at[slot], loaded.at[slot])
                    plgpu.copy_gmem_to_smem(b.at[i, slot], b_smem.at[slot], loaded.at[slot])

                @pl.loop(0, 2)
                def _(j):
                    plgpu.barrier_wait(loaded.at[j])
                    plgpu.tcgen05_mma(acc, a_smem.at[j], b_smem.at[j].T, accumulate=j > 0)

                plgpu.tcgen05_commit_arrive(done)

        @pl.when(lax.axis_index("wg") == 1)
        def _():
            @pl.loop(0, tiles)
            def _(i):
                plgpu.barrier_wait(done)
                put(out_smem, read(acc).astype(jnp.float16))
                plgpu.copy_smem_to_gmem(out_smem, out.at[i])
                plgpu.wait_smem_to_gmem(0)
                pl.when(i + 1 < tiles)(lambda: plgpu.barrier_arrive(free))

    union = plgpu.RefUnion((smem((2, m, k)), smem((2, n, k))), smem((m, n)))
    barriers = plgpu.Barrier(num_arrivals=2, num_barriers=2), _signal(), _signal()
    inputs, out = [(2, m, k), (tiles, 2, n, k)], array((tiles, m, n), "float16")
    case = launch(body, inputs, out, union, tmem((m, n)), *barriers, **TWO_WARPGROUPS)
    return with_reference(case, lambda a, b: np.einsum("smk,isnk->imn", a, b))


def handed_over(shape, cleared=None, m=24, n=16, k=32):
    """One warpgroup fills a member of this shape, and the other multiplies the second member.

    That is also zeroed, to no effect: by the "reader" first, by the "writer" first, or "later".
    """

    def body(a, b, out, union, b_smem, acc, loaded, turn, done):
        filled, operand = union

        def clear():
            put(operand, jnp.zeros(operand.shape, operand.dtype))

        @pl.when(lax.axis_index("wg") == 0)
        def _():
            if cleared == "writer":
                clear(), plgpu.barrier_arrive(turn)
            if cleared in ("reader", "writer"):
                plgpu.barrier_wait(turn)
            plgpu.copy_gmem_to_smem(a, filled, loaded)
            if cleared == "later":
                plgpu.barrier_wait(turn), clear()

        @pl.when(lax.axis_index("wg") == 1)
        def _():
            if cleared == "reader":
                clear(), plgpu.barrier_arrive(turn)
            plgpu.barrier_wait(loaded)
            plgpu.tcgen05_mma(acc, operand, put(b_smem, load(b)).T, done, accumulate=False)
            plgpu.barrier_wait(done)
            store(out, read(acc))
            if cleared == "later":
                plgpu.barrier_arrive(turn)

    union = plgpu.RefUnion(smem(shape, swizzle=64), smem((m, k), swizzle=64))
    scratch = union, smem((n, k)), tmem((m, n)), plgpu.Barrier(), plgpu.Barrier(), _signal()
    case = launch(body, [shape, (n, k)], (m, n), *scratch, **TWO_WARPGROUPS)
    return with_reference(case, lambda a, b: a.reshape(m, k) @ b.T)
