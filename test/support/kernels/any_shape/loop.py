"""A loop over tiles of K, fed in each of the ways that a kernel can."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import Case, array, bits, swizzled
from support.kernels.any_shape.parts import ARCHS, acc_dtype, accumulated, lazy_kernel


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
    repeats=None,
    **params,
):
    """Sums `steps` tiles of K. The arrays end in `margin` more rows and columns, all NaN.

    `feed` is how the tiles get to SMEM. `a_outside_smem` moves A on to TMEM or the registers.
    `repeats` unrolls all of that, with buffers and a result for each time.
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

        for target in [out.at[i] for i in range(repeats)] if repeats else [out]:
            result = accumulated(op, (m, n, k), dtype, loop, a_outside_smem)
            plgpu.store(target, result, optimized=False)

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
    out_shape = (repeats, m, n) if repeats else (m, n)
    return Case(
        lazy_kernel(body, array(out_shape, acc_dtype(dtype)), scratch, **params),
        tuple(array(shape, dtype) for shape in shapes),
        arch or ARCHS[op],
        examples.adjusted(exact, with_margins, lambda one, *_: np.broadcast_to(one, out_shape)),
    )
