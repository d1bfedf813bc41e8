"""Matmuls with a pipelined main loop, for a tile of any shape.

Each takes the shape of one step's product and the number of steps. B is stored as [N, K], like the
weights of a layer, unless it says otherwise.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array, swizzled

STAGES = 2
E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
SCALE_BLOCK = 32


def _parts(size, count):
    return [pl.ds(i * size // count, size // count) for i in range(count)]


def _store(out, value):
    plgpu.store(out, value, optimized=False)


def _warp_specialized(steps, inputs, multiply, write_back, result, tmem, pair=False):
    """One warp loads, one multiplies, and a second warpgroup writes the result.

    Each of `inputs` is a tile's SMEM and the dimension along which the steps go. With `pair`, two
    blocks each load half of every input's rows, and the first multiplies.
    """
    axis = "pair" if pair else None
    shared = {"collective_axes": axis, "leader_tracked": plgpu.CopyPartition.PARTITIONED(0)}

    def body(*refs, buffers, tmem, full, free, done):
        *sources, out = refs
        block = jax.lax.axis_index(axis) if pair else 0

        def load(i):
            slot = jax.lax.rem(i, STAGES)
            pl.when(i >= STAGES)(lambda: plgpu.barrier_wait(free.at[slot]))
            for source, buffer, (tile, dim) in zip(sources, buffers, inputs, strict=True):
                window = (*[slice(None)] * dim, pl.ds(i * tile.shape[dim], tile.shape[dim]))
                options = shared if pair else {}
                plgpu.copy_gmem_to_smem(
                    source.at[window], buffer.at[slot], full.at[slot], **options
                )

        def consume(i):
            slot = jax.lax.rem(i, STAGES)
            plgpu.barrier_wait(full.at[slot])
            multiply(*tmem, *(buffer.at[slot] for buffer in buffers), accumulate=i > 0)
            plgpu.tcgen05_commit_arrive(free.at[slot], collective_axis=axis)

        @pl.when(jax.lax.axis_index("wg") == 0)
        def _():
            @plgpu.warp_map
            def _(warp):
                pl.when(warp == 0)(lambda: pl.loop(0, steps)(load))

                @pl.when((warp == 1) & (block == 0))
                def _():
                    pl.loop(0, steps)(consume)
                    plgpu.tcgen05_commit_arrive(done, collective_axis=axis)

        @pl.when(jax.lax.axis_index("wg") == 1)
        def _():
            plgpu.barrier_wait(done)
            rows = result[0] // 2
            write_back(out.at[pl.ds(block * rows, rows)] if pair else out, *tmem)
            plgpu.wait_load_tmem()

    scratch = {
        "buffers": [
            plgpu.SMEM((STAGES, *tile.shape), tile.dtype, transforms=tile.transforms)
            for tile, _ in inputs
        ],
        "tmem": tmem,
        "full": plgpu.Barrier(num_arrivals=len(inputs), num_barriers=STAGES),
        "free": plgpu.Barrier(num_barriers=STAGES, orders_tensor_core=True),
        "done": plgpu.Barrier(orders_tensor_core=True),
    }
    return plgpu.kernel(
        body,
        out_type=array(result, "float32"),
        scratch_types=scratch,
        num_threads=2,
        thread_name="wg",
        **({"cluster": (2,), "cluster_names": (axis,)} if pair else {}),
    )


def _write_first(out, acc, *_):
    _store(out, plgpu.async_load_tmem(acc))


def tcgen05(m, n, k, steps, row_parts=1, pair=False, swizzle=None, n_major=False):
    """With `pair`, m and n span two blocks. With `n_major`, B is stored as [K, N]."""
    blocks, axis = (2, "pair") if pair else (1, None)
    parts = _parts(m // blocks, row_parts)

    def multiply(accs, a, b, accumulate):
        for acc, rows in zip(accs, parts, strict=True):
            rhs = b if n_major else b.T
            plgpu.tcgen05_mma(acc, a.at[rows], rhs, accumulate=accumulate, collective_axis=axis)

    def write_back(out, accs):
        for acc, rows in zip(accs, parts, strict=True):
            _write_first(out.at[rows], acc)

    def tile(*shape):
        return plgpu.SMEM(shape, jnp.float16, transforms=swizzled(swizzle, "float16"))

    inputs = [(tile(m // blocks, k), 1), (tile(k, n), 0) if n_major else (tile(n // blocks, k), 1)]
    accs = [plgpu.TMEM((rows.size, n), jnp.float32, collective=pair) for rows in parts]
    return _warp_specialized(steps, inputs, multiply, write_back, (m, n), [accs], pair)


def block_scaled(m, n, k, steps):
    def multiply(acc, a_scale, b_scale, a, b, a_staged, b_staged, accumulate):
        plgpu.async_copy_scales_to_tmem(a_staged, a_scale)
        plgpu.async_copy_scales_to_tmem(b_staged, b_scale)
        plgpu.tcgen05_mma(acc, a, b.T, a_scale=a_scale, b_scale=b_scale, accumulate=accumulate)

    staged = plgpu.SMEM((1, k // SCALE_BLOCK // 4, 32, 16), E8M0)
    scales = plgpu.TMEM((128, k // SCALE_BLOCK), E8M0, layout=plgpu.TMEMLayout.SCALES_LAYOUT)
    tiles = plgpu.SMEM((m, k), E4M3), plgpu.SMEM((n, k), E4M3), staged, staged
    tmem = [plgpu.TMEM((m, n), jnp.float32), scales, scales]
    return _warp_specialized(steps, [(t, 1) for t in tiles], multiply, _write_first, (m, n), tmem)


def sparse(m, n, k, steps):
    def multiply(acc, metadata, a, b, staged, accumulate):
        plgpu.async_copy_sparse_metadata_to_tmem(staged, metadata)
        plgpu.tcgen05_mma(acc, a, b.T, a_sparse_metadata=metadata, accumulate=accumulate)

    tiles = (
        plgpu.SMEM((m, k // 2), jnp.float16),
        plgpu.SMEM((n, k), jnp.float16),
        plgpu.SMEM((1, k // 128, 128, 64), jnp.uint2),
    )
    layout = plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT
    tmem = [plgpu.TMEM((m, n), jnp.float32), plgpu.TMEM((128, k // 2), jnp.uint2, layout=layout)]
    return _warp_specialized(steps, [(t, 1) for t in tiles], multiply, _write_first, (m, n), tmem)


def _over_k(step, m, n, k, steps, swizzles=(None, None), delay_release=0, **options):
    specs = [
        plgpu.BlockSpec(
            (rows, k),
            lambda i: (0, i),
            transforms=swizzled(swizzle, "float16"),
            delay_release=delay_release,
        )
        for rows, swizzle in zip((m, n), swizzles, strict=True)
    ]
    stages = STAGES + delay_release
    return plgpu.emit_pipeline(
        step, grid=(steps,), in_specs=specs, max_concurrent_steps=stages, **options
    )


def tcgen05_from_tmem(m, n, k, steps, delay_release=0):
    """A passes through the registers into TMEM, as attention's probabilities do."""

    def body(a, b, out, acc, a_tmem, done):
        def step(indices, a_smem, b_smem):
            plgpu.async_store_tmem(a_tmem, a_smem[...])
            plgpu.commit_tmem()
            plgpu.tcgen05_mma(acc, a_tmem, b_smem.T, done, accumulate=indices[0] > 0)
            plgpu.barrier_wait(done)

        _over_k(step, m, n, k, steps, delay_release=delay_release)(a, b)
        _write_first(out, acc)
        plgpu.wait_load_tmem()

    scratch = [
        plgpu.TMEM((m, n), jnp.float32),
        plgpu.TMEM((m, k), jnp.float16, packed=True),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    return plgpu.kernel(body, out_type=array((m, n), "float32"), scratch_types=scratch)


def wgmma(m, n, k, steps, column_parts=1, a_in_registers=False, swizzles=(None, None)):
    parts = _parts(n, column_parts)

    def body(a, b, out):
        def accumulate(*accs):
            def step(_, a_smem, b_smem):
                lhs = a_smem[...] if a_in_registers else a_smem
                for acc, columns in zip(accs, parts, strict=True):
                    plgpu.wgmma(acc, lhs, b_smem.at[columns].T)
                plgpu.wgmma_wait(0 if a_in_registers else column_parts)

            _over_k(step, m, n, k, steps, swizzles, delay_release=1)(a, b)
            for acc, columns in zip(accs, parts, strict=True):
                _store(out.at[:, columns], acc[...])

        pl.run_scoped(accumulate, *(plgpu.ACC((m, part.size), jnp.float32) for part in parts))

    return plgpu.kernel(body, out_type=array((m, n), "float32"))


def weighted(m, n, k, steps):
    """Each step's product is multiplied by float32 weights, which the threads load from SMEM."""

    def body(a, b, weights, out):
        def step(_, a_smem, b_smem, weights_smem, total):
            def product(acc):
                plgpu.wgmma(acc, a_smem, b_smem.T)
                return acc[...]

            return (
                total + pl.run_scoped(product, plgpu.ACC((m, n), jnp.float32)) * weights_smem[...]
            )

        specs = [plgpu.BlockSpec(shape, lambda i: (0, i)) for shape in ((m, k), (n, k), (m, n))]
        options = {"max_concurrent_steps": STAGES, "init_carry": jnp.zeros((m, n), jnp.float32)}
        _store(
            out, plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, **options)(a, b, weights)
        )

    return plgpu.kernel(body, out_type=array((m, n), "float32"))


def tcgen05_like_wgmma(m, n, k, steps):
    """What `wgmma` is by hand: each step leaves its MMA running, and waits for the one before."""

    def body(a, b, out, acc, done):
        def step(indices, a_smem, b_smem):
            [i] = indices
            plgpu.tcgen05_mma(acc, a_smem, b_smem.T, done.at[i & 1], accumulate=i > 0)
            pl.when(i > 0)(lambda: plgpu.barrier_wait(done.at[(i - 1) & 1]))

        _over_k(step, m, n, k, steps, delay_release=1)(a, b)
        plgpu.barrier_wait(done.at[(steps - 1) % 2])
        _write_first(out, acc)
        plgpu.wait_load_tmem()

    done = plgpu.Barrier(num_barriers=2, orders_tensor_core=True)
    scratch = [plgpu.TMEM((m, n), jnp.float32), done]
    return plgpu.kernel(body, out_type=array((m, n), "float32"), scratch_types=scratch)


def mma(m, n, k, steps):
    def body(a, b, out):
        def step(_, a_smem, b_smem, acc):
            lhs, rhs = (plgpu.load(ref, optimized=False) for ref in (a_smem, b_smem.T))
            return plgpu.mma(acc, lhs, rhs)

        zeros = jnp.zeros((m, n), jnp.float32)
        _store(out, _over_k(step, m, n, k, steps, init_carry=zeros)(a, b))

    return plgpu.kernel(body, out_type=array((m, n), "float32"))


def mma_like_wgmma(m, n, k, steps, columns=32):
    """What `wgmma` is by hand. B comes so many `columns` at a time, which spares registers."""
    parts = _parts(n, n // columns)
    layouts = plgpu.Layout.MMA_LHS(jnp.float16), plgpu.Layout.MMA_RHS(jnp.float16)

    def body(a, b, out):
        def step(_, a_smem, b_smem, accs):
            lhs = plgpu.load(a_smem, layout=layouts[0])
            loads = (plgpu.load(b_smem.at[part].T, layout=layouts[1]) for part in parts)
            accs = [plgpu.mma(acc, lhs, rhs) for acc, rhs in zip(accs, loads, strict=True)]
            plgpu.commit_smem()
            return accs

        zeros = [jnp.zeros((m, columns), jnp.float32)] * len(parts)
        swizzles = (min(2 * k, 128),) * 2
        accs = _over_k(step, m, n, k, steps, swizzles, delay_release=1, init_carry=zeros)(a, b)
        for acc, part in zip(accs, parts, strict=True):
            _store(out.at[:, part], acc)

    return plgpu.kernel(body, out_type=array((m, n), "float32"))


def scores(m, n, k, steps, op):
    """Attention's Q @ K.T, in a loop over tiles of queries. k is the size of a head."""

    def body(queries, keys, out, keys_smem, loaded, acc=None, done=None):
        def step(indices, queries_smem):
            def with_wgmma(acc):
                plgpu.wgmma(acc, queries_smem, keys_smem.T)
                return acc[...]

            rows = out.at[pl.ds(indices[0] * m, m)]
            if op == "wgmma":
                _store(rows, pl.run_scoped(with_wgmma, plgpu.ACC((m, n), jnp.float32)))
            else:
                plgpu.tcgen05_mma(acc, queries_smem, keys_smem.T, done, accumulate=False)
                plgpu.barrier_wait(done)
                _write_first(rows, acc)
                plgpu.wait_load_tmem()

        plgpu.copy_gmem_to_smem(keys, keys_smem, loaded)
        plgpu.barrier_wait(loaded)
        specs = [plgpu.BlockSpec((m, k), lambda i: (i, 0))]
        plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=STAGES)(
            queries
        )

    scratch = [plgpu.SMEM((n, k), jnp.float16), plgpu.Barrier()]
    if op == "tcgen05":
        scratch += [plgpu.TMEM((m, n), jnp.float32), plgpu.Barrier(orders_tensor_core=True)]
    return plgpu.kernel(body, out_type=array((steps * m, n), "float32"), scratch_types=scratch)


def attention(m, n, k, steps):
    """Flash attention for m queries, in a loop over tiles of n keys. k is the size of a head."""

    def across(vector, like):
        return jax.lax.broadcast_in_dim(vector, like.shape, [0])

    def body(queries, keys, values, out, q_smem, loaded):
        def step(_, k_smem, v_smem, carry):
            def scores(acc):
                plgpu.wgmma(acc, q_smem, k_smem.T)
                return acc[...]

            o, top, total = carry
            s = pl.run_scoped(scores, plgpu.ACC((m, n), jnp.float32))
            new_top = jnp.maximum(top, s.max(axis=1))
            alpha, p = jnp.exp2(top - new_top), jnp.exp2(s - across(new_top, s))
            add = pl.run_state(lambda acc: plgpu.wgmma(acc, p.astype(jnp.float16), v_smem))
            o = add(plgpu.ACC.init(o * across(alpha, o)))
            return o, new_top, total * alpha + p.sum(axis=1)

        plgpu.copy_gmem_to_smem(queries, q_smem, loaded)
        plgpu.barrier_wait(loaded)
        o, _, total = plgpu.emit_pipeline(
            step,
            grid=(steps,),
            in_specs=[plgpu.BlockSpec((n, k), lambda i: (i, 0))] * 2,
            max_concurrent_steps=STAGES,
            init_carry=(jnp.zeros((m, k)), jnp.full((m,), -1e30, jnp.float32), jnp.zeros((m,))),
        )(keys, values)
        _store(out, o / across(total, o))

    scratch = [plgpu.SMEM((m, k), jnp.float16), plgpu.Barrier()]
    return plgpu.kernel(body, out_type=array((m, k), "float32"), scratch_types=scratch)
