"""Kernels whose MMAs have any shape. TMEM is declared inside the traced function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples, sparse
from support.case import BLACKWELL, HOPPER, Case, array, bits, compiler_params, swizzled

_ARCHS = {"tcgen05": BLACKWELL, "wgmma": HOPPER, "mma": HOPPER}


def _acc_dtype(dtype):
    return jnp.int32 if dtype == "int8" else jnp.float32


def _kernel(body, out_type, scratch=tuple, auto_barriers=True, **options):
    params = compiler_params(auto_barriers=auto_barriers)
    return lambda *args: plgpu.kernel(
        body, out_type=out_type, scratch_types=scratch(), compiler_params=params, **options
    )(*args)


def _accumulated(op, shape, dtype, loop, in_tmem=False):
    """The sum of the products that `loop` asks for, by calling `multiply(lhs, rhs, is_first)`."""

    def on_hopper(acc):
        def multiply(lhs, rhs, is_first):
            plgpu.wgmma(acc, plgpu.load(lhs, optimized=False) if in_tmem else lhs, rhs)
            plgpu.wgmma_wait(0)

        loop(multiply)
        return acc[...]

    def on_blackwell(acc, done, a_tmem=None):
        def multiply(lhs, rhs, is_first):
            if in_tmem:
                plgpu.async_store_tmem(a_tmem, plgpu.load(lhs, optimized=False))
                plgpu.commit_tmem()
            accumulate = not is_first if isinstance(is_first, bool) else ~is_first
            plgpu.tcgen05_mma(acc, a_tmem if in_tmem else lhs, rhs, done, accumulate=accumulate)
            plgpu.barrier_wait(done)

        loop(multiply)
        result = plgpu.async_load_tmem(acc)
        plgpu.wait_load_tmem()
        return result

    m, n, k = shape
    if op == "wgmma":
        return pl.run_scoped(on_hopper, plgpu.ACC((m, n), _acc_dtype(dtype)))
    scratch = [plgpu.TMEM((m, n), _acc_dtype(dtype)), plgpu.Barrier(orders_tensor_core=True)]
    if in_tmem:
        scratch.append(plgpu.TMEM((m, k), jnp.dtype(dtype), packed=True))
    return pl.run_scoped(on_blackwell, *scratch)


def k_loop(
    op="tcgen05",
    m=128,
    n=64,
    k=24,
    steps=3,
    dtype="float16",
    feed="stages",
    transpose_a=False,
    transpose_b=False,
    swizzle=None,
    a_outside_smem=False,
    margin=0,
    spare_smem=0,
    arch=None,
    **params,
):
    """Sums `steps` tiles of K. The arrays end in `margin` more rows and columns, all NaN.

    `feed` is how the tiles get to SMEM. `a_outside_smem` moves A on to TMEM or the registers.
    """
    flips, transforms = (transpose_a, transpose_b), swizzled(swizzle, dtype)

    def stored(a, b):
        return [pair[::-1] if flip else pair for pair, flip in zip((a, b), flips, strict=True)]

    def buffers(*stages):
        return [plgpu.SMEM((*stages, *t), jnp.dtype(dtype), transforms=transforms) for t in tiles]

    tiles, whole = stored((m, k), (k, n)), stored((m, steps * k), (steps * k, n))

    def body(a, b, out, loaded, *_):
        def sources(i):
            ks = pl.ds(i * k, k)
            windows = stored((pl.ds(0, m), ks), (ks, pl.ds(0, n)))
            return [ref.at[window] for ref, window in zip((a, b), windows, strict=True)]

        def fetch(i, destinations, slot=0):
            for source, destination in zip(sources(i), destinations, strict=True):
                plgpu.copy_gmem_to_smem(source, destination, loaded.at[slot])

        def loop(multiply):
            def step(i, *refs):
                multiply(*(r.T if f else r for r, f in zip(refs, flips, strict=True)), i == 0)

            def stages(*refs):
                fetch(0, [ref.at[0] for ref in refs])

                @pl.loop(0, steps)
                def _(i):
                    slot, other = jax.lax.rem(i, 2), jax.lax.rem(i + 1, 2)
                    pl.when(i + 1 < steps)(lambda: fetch(i + 1, [r.at[other] for r in refs], other))
                    plgpu.barrier_wait(loaded.at[slot])
                    step(i, *(ref.at[slot] for ref in refs))

            def fetch_and_step(i, *refs):
                fetch(i, refs)
                plgpu.barrier_wait(loaded.at[0])
                step(i, *refs)

            def store_and_step(i, *refs):
                for source, ref in zip(sources(i), refs, strict=True):
                    plgpu.store(ref, plgpu.load(source, optimized=False), optimized=False)
                plgpu.commit_smem()
                step(i, *refs)

            def spoil(ref):
                ref[...] = jnp.full(ref.shape, -1, ref.dtype)
                plgpu.commit_smem()

            def between_scopes(i):
                pl.run_scoped(spoil, junk)
                pl.run_scoped(functools.partial(fetch_and_step, i), *buffers())

            def in_union(union):
                @pl.loop(0, steps)
                def _(i):
                    spoil(union[0])
                    fetch_and_step(i, *union[1])

            junk = plgpu.SMEM((8192,), jnp.int32)
            if feed == "stages":
                pl.run_scoped(stages, *buffers(2))
            elif feed == "scopes":
                pl.loop(0, steps)(between_scopes)
            elif feed == "union":
                pl.run_scoped(in_union, plgpu.RefUnion(junk, buffers()))
            elif feed == "stores":
                pl.loop(0, steps)(
                    lambda i: pl.run_scoped(functools.partial(store_and_step, i), *buffers())
                )
            else:
                specs = [
                    plgpu.BlockSpec(
                        tile,
                        lambda i, j=j: stored((0, i), (i, 0))[j],
                        transforms=transforms,
                    )
                    for j, tile in enumerate(tiles)
                ]
                plgpu.emit_pipeline(
                    lambda indices, *refs: step(indices[0], *refs),
                    grid=(steps,),
                    in_specs=specs,
                    max_concurrent_steps=2,
                )(a, b)

        result = _accumulated(op, (m, n, k), dtype, loop, a_outside_smem)
        plgpu.store(out, result, optimized=False)

    def scratch():
        spare = [plgpu.SMEM((spare_smem,), jnp.int8)] if spare_smem else []
        return [plgpu.Barrier(num_arrivals=2, num_barriers=2), *spare]

    # The rows of an array that TMA reads are whole multiples of 16 bytes.
    unit = 128 // bits(dtype)
    shapes = [(rows + margin, -(-(columns + margin) // unit) * unit) for rows, columns in whole]

    def with_margins(*arrays):
        junk = 99 if dtype == "int8" else np.nan
        padded = [np.full(shape, junk, jnp.dtype(dtype)) for shape in shapes]
        for outer, inner in zip(padded, arrays, strict=True):
            outer[: inner.shape[0], : inner.shape[1]] = inner
        return padded

    exact = examples.product(*(array(shape, dtype) for shape in whole), *flips)
    return Case(
        _kernel(body, array((m, n), _acc_dtype(dtype)), scratch, **params),
        tuple(array(shape, dtype) for shape in shapes),
        arch or _ARCHS[op],
        examples.adjusted(exact, inputs=with_margins),
    )


def in_registers(m, n, k, dtype="float16"):
    def body(a, b, out):
        lhs = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(jnp.dtype(dtype)), optimized=False)
        rhs = plgpu.load(b.T, layout=plgpu.Layout.MMA_RHS(jnp.dtype(dtype)), optimized=False)
        out[...] = plgpu.mma(jnp.zeros((m, n), _acc_dtype(dtype)), lhs, rhs)

    args = array((m, k), dtype), array((n, k), dtype)
    kernel = _kernel(body, array((m, n), _acc_dtype(dtype)))
    return Case(kernel, args, HOPPER, examples.product(*args, transpose_b=True))


def _halves(m, n, k, steps=1, transpose_b=False):
    """The arguments and the example of a product whose rows two warpgroups or blocks share."""
    b_shape = (n, steps * k) if transpose_b else (steps * k, n)
    args = array((2 * m, steps * k), "float16"), array(b_shape, "float16")
    return {"args": args, "example": examples.product(*args, transpose_b=transpose_b)}


def specialized_wgmma(m, n, k, steps=3):
    """Two warpgroups, each with its rows of the LHS, and a third that loads."""

    def body(a, b, out):
        def compute(pipeline):
            def accumulate(acc):
                pipeline(acc)
                return acc[...]

            result = pl.run_scoped(accumulate, plgpu.ACC((m, n), jnp.float32))
            plgpu.store(out.at[pl.ds(jax.lax.axis_index("wg") * m, m)], result, optimized=False)

        def step(_, a_smem, b_smem, acc):
            plgpu.wgmma(acc, a_smem.at[pl.ds(jax.lax.axis_index("wg") * m, m)], b_smem.T)
            plgpu.wgmma_wait(0)
            return acc

        plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(steps,),
            in_specs=[plgpu.BlockSpec((rows, k), lambda i: (0, i)) for rows in (2 * m, n)],
            max_concurrent_steps=2,
            num_compute_wgs=2,
            wg_axis="wg",
            memory_registers=40,
            compute_context=compute,
        )(a, b)

    kernel = _kernel(body, array((2 * m, n), "float32"), num_threads=3, thread_name="wg")
    return Case(kernel, arch=HOPPER, **_halves(m, n, k, steps, transpose_b=True))


def specialized_tcgen05(m, n, k, steps=3, **params):
    """A warp loads and a warp multiplies, into two halves of one accumulator in turn."""

    def body(a, b, out, a_smem, b_smem, accs, full, free, done):
        def each_step(function):
            pl.loop(0, 2 * steps)(
                lambda t: function(t, jax.lax.div(t, steps), jax.lax.rem(t, steps), t % 2)
            )

        def load(t, half, i, slot):
            pl.when(t >= 2)(lambda: plgpu.barrier_wait(free.at[slot]))
            ks = pl.ds(i * k, k)
            plgpu.copy_gmem_to_smem(a.at[pl.ds(half * m, m), ks], a_smem.at[slot], full.at[slot])
            plgpu.copy_gmem_to_smem(b.at[ks], b_smem.at[slot], full.at[slot])

        def multiply(t, half, i, slot):
            plgpu.barrier_wait(full.at[slot])
            operands = accs.at[:, pl.ds(half * n, n)], a_smem.at[slot], b_smem.at[slot]
            plgpu.tcgen05_mma(*operands, free.at[slot], accumulate=i > 0)
            pl.when(i == steps - 1)(lambda: plgpu.tcgen05_commit_arrive(done.at[half]))

        @pl.when(jax.lax.axis_index("wg") == 0)
        def _():
            @plgpu.warp_map
            def _(warp):
                pl.when(warp == 0)(lambda: each_step(load))
                pl.when(warp == 1)(lambda: each_step(multiply))

        @pl.when(jax.lax.axis_index("wg") == 1)
        def _():
            @pl.loop(0, 2)
            def _(half):
                plgpu.barrier_wait(done.at[half])
                result = plgpu.async_load_tmem(accs.at[:, pl.ds(half * n, n)])
                plgpu.store(out.at[pl.ds(half * m, m)], result, optimized=False)

    def scratch():
        return [
            plgpu.SMEM((2, m, k), jnp.float16),
            plgpu.SMEM((2, k, n), jnp.float16),
            plgpu.TMEM((m, 2 * n), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=2),
            *[plgpu.Barrier(num_barriers=2, orders_tensor_core=True)] * 2,
        ]

    out_type = array((2 * m, n), "float32")
    kernel = _kernel(body, out_type, scratch, num_threads=2, thread_name="wg", **params)
    return Case(kernel, **_halves(m, n, k, steps))


_PAIR = {"cluster": (2,), "cluster_names": ("pair",)}


def collective(m, n, k, steps=1, transpose_b=True):
    """Each block of a pair has `m` rows and half of N."""
    b_tile = (n // 2, k) if transpose_b else (k, n // 2)

    def body(a, b, out, a_smem, b_smem, acc, loaded, done):
        me = jax.lax.axis_index("pair")

        @pl.loop(0, steps)
        def _(i):
            ks = pl.ds(i * k, k)
            b_copy = (b.at[:, ks], b_smem, 0) if transpose_b else (b.at[ks], b_smem, 1)
            for source, destination, axis in ((a.at[:, ks], a_smem, 0), b_copy):
                partition = plgpu.CopyPartition.PARTITIONED(axis)
                plgpu.copy_gmem_to_smem(
                    source, destination, loaded, collective_axes="pair", leader_tracked=partition
                )

            @pl.when(me == 0)
            def _():
                plgpu.barrier_wait(loaded)
                rhs = b_smem.T if transpose_b else b_smem
                plgpu.tcgen05_mma(acc, a_smem, rhs, done, accumulate=i > 0, collective_axis="pair")

            plgpu.barrier_wait(done)

        plgpu.store(out.at[pl.ds(me * m, m)], plgpu.async_load_tmem(acc), optimized=False)

    def scratch():
        return [
            plgpu.SMEM((m, k), jnp.float16),
            plgpu.SMEM(b_tile, jnp.float16),
            plgpu.TMEM((m, n), jnp.float32, collective=True),
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(orders_tensor_core=True),
        ]

    kernel = _kernel(body, array((2 * m, n), "float32"), scratch, **_PAIR)
    return Case(kernel, **_halves(m, n, k, steps, transpose_b))


def multicast(m, n, k, transpose_b=False):
    """Two blocks, each with its rows of the LHS, fetch the RHS together."""

    def body(a, b, out, a_smem, b_smem, loaded):
        rows = pl.ds(jax.lax.axis_index("pair") * m, m)
        plgpu.copy_gmem_to_smem(a.at[rows], a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded, collective_axes="pair")
        plgpu.barrier_wait(loaded)
        rhs = b_smem.T if transpose_b else b_smem
        result = _accumulated("wgmma", (m, n, k), "float16", lambda dot: dot(a_smem, rhs, True))
        plgpu.store(out.at[rows], result, optimized=False)

    def scratch():
        tiles = (m, k), (n, k) if transpose_b else (k, n)
        return [*(plgpu.SMEM(t, jnp.float16) for t in tiles), plgpu.Barrier(num_arrivals=2)]

    kernel = _kernel(body, array((2 * m, n), "float32"), scratch, **_PAIR)
    return Case(kernel, arch=HOPPER, **_halves(m, n, k, transpose_b=transpose_b))


def shared_operand(op, m, k, use):
    """Multiplies A by its own transpose, and has a second use for its buffer."""

    def body(a, out, second, a_smem, loaded):
        def product(lhs, rhs):
            shape = lhs.shape[0], rhs.shape[1], lhs.shape[1]
            return _accumulated(op, shape, "float16", lambda dot: dot(lhs, rhs, True))

        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.store(out, product(a_smem, a_smem.T), optimized=False)
        if use == "copy":
            plgpu.copy_smem_to_gmem(a_smem, second)
            plgpu.wait_smem_to_gmem(0)
            return
        value = product(a_smem.T, a_smem) if use == "mma" else plgpu.load(a_smem, optimized=False)
        plgpu.store(second, value, optimized=False)

    def scratch():
        return [plgpu.SMEM((m, k), jnp.float16), plgpu.Barrier()]

    def example(rng):
        a = rng.integers(-3, 4, (m, k)).astype(np.float16)
        wide = examples.wide(a)
        return (a,), (wide @ wide.T, wide.T @ wide if use == "mma" else a)

    second = array((k, k), "float32") if use == "mma" else array((m, k), "float16")
    kernel = _kernel(body, (array((m, m), "float32"), second), scratch)
    return Case(kernel, (array((m, k), "float16"),), _ARCHS[op], example)


def sparse_product(m, n, k=128, **options):
    args = array((m, k // 2), "float16"), array((k, n), "float16")
    return Case(
        lambda *arrays: sparse.single(m, n, k, **options).fn(*arrays),
        (*args, array((1, k // 128, 128, 64), "uint2")),
        example=examples.sparse_product(*args),
    )


def block_scaled(m, n, k=128, scale_rows=128):
    """`scale_rows` is the height of A's scales in TMEM."""
    block, dtype, scale_dtype = 32, jnp.float8_e4m3fn, jnp.float8_e8m0fnu
    operands = array((m, k), dtype), array((n, k), dtype)
    args = *operands, *[array((1, k // block // 4, 32, 16), scale_dtype)] * 2

    def body(a, b, a_scale, b_scale, out, staged, scales, acc, loaded, done):
        for source, destination in zip((a, b, a_scale, b_scale), staged, strict=True):
            plgpu.copy_gmem_to_smem(source, destination, loaded)
        plgpu.barrier_wait(loaded)
        for source, destination in zip(staged[2:], scales, strict=True):
            plgpu.async_copy_scales_to_tmem(source, destination)
        given = {"a_scale": scales[0], "b_scale": scales[1]}
        plgpu.tcgen05_mma(acc, staged[0], staged[1].T, done, accumulate=False, **given)
        plgpu.barrier_wait(done)
        plgpu.store(out, plgpu.async_load_tmem(acc), optimized=False)

    def scratch():
        layout = plgpu.TMEMLayout.SCALES_LAYOUT
        return [
            [plgpu.SMEM(arg.shape, arg.dtype) for arg in args],
            [plgpu.TMEM((r, k // block), scale_dtype, layout=layout) for r in (scale_rows, 128)],
            plgpu.TMEM((m, n), jnp.float32),
            plgpu.Barrier(num_arrivals=4),
            plgpu.Barrier(orders_tensor_core=True),
        ]

    def example(rng):
        inputs = examples.like(rng, *operands)
        scales = 2.0 ** rng.integers(0, 3, (2, 128, k // block))
        a, b = (
            examples.wide(x) * np.repeat(s[: len(x)], block, axis=1)
            for x, s in zip(inputs, scales, strict=True)
        )
        tiles = scales.reshape(2, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).reshape(2, 1, -1, 32, 16)
        return [*inputs, *tiles.astype(scale_dtype)], a @ b.T

    return Case(_kernel(body, array((m, n), "float32"), scratch), args, example=example)
