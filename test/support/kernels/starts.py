"""Kernels in which it matters where a copy, a view or an MMA's operand starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params

STEPS = 3


def _case(kernel, shapes, reference, arch=HOPPER):
    def example(rng):
        inputs = [rng.integers(-3, 4, shape).astype(np.float16) for shape in shapes]
        return inputs, reference(*(x.astype(np.float32) for x in inputs))

    return Case(kernel, tuple(array(shape, "float16") for shape in shapes), arch, example)


def _wgmma(a, b):
    def multiply(acc):
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _window(x, start, width):
    """TMA reads zeros outside the array."""
    margin = 512
    return np.pad(x, ((0, 0), (margin, margin)))[:, margin + start : margin + start + width]


def _each_step(how, step):
    """Runs `step` for each index, which the kernel gets in one of several ways."""
    if how == "unrolled":
        for i in range(STEPS):
            step(i)
    elif how == "loop":
        pl.loop(0, STEPS)(step)
    elif how == "carried":
        jax.lax.fori_loop(0, STEPS, lambda _, i: (step(i), i + 1)[1], jnp.int32(0))
    elif how == "while":
        jax.lax.while_loop(lambda i: i * i < STEPS**2, lambda i: (step(i), i + 1)[1], jnp.int32(0))
    else:
        step(jax.lax.axis_index(how))


_LAUNCHES = {
    "grid": {"grid": (STEPS,), "grid_names": ("grid",)},
    "cluster": {"cluster": (STEPS,), "cluster_names": ("cluster",)},
    "thread": {"num_threads": STEPS, "thread_name": "thread"},
}
WAYS_TO_COUNT = ("unrolled", "loop", "carried", "while", *_LAUNCHES)


def copied_windows(start_of, how, only_if=lambda i: i >= 0, gmem_columns=256, lane=False):
    """Copies 64 columns from `start_of(i)` for each step i that `only_if` lets through."""

    def body(x, out, tiles, loaded):
        def step(i):
            @pl.when(only_if(i))
            def _():
                plgpu.copy_gmem_to_smem(x.at[:, pl.ds(start_of(i), 64)], tiles.at[i], loaded.at[i])
                plgpu.barrier_wait(loaded.at[i])
                plgpu.copy_smem_to_gmem(tiles.at[i], out.at[i])
                plgpu.wait_smem_to_gmem(0)

        _each_step(how, step)

    shape = (STEPS, 4, 64)
    scratch = [plgpu.SMEM(shape, jnp.float16), plgpu.Barrier(num_barriers=STEPS)]
    kernel = plgpu.kernel(
        body,
        out_type=array(shape, "float16"),
        scratch_types=scratch,
        compiler_params=compiler_params(lane),
        **_LAUNCHES.get(how, {}),
    )
    return _case(kernel, [(4, gmem_columns)], lambda x: x)


def loaded_start(start_of, n, m=64):
    """Multiplies by `n` columns of the RHS, from a start that depends on the kernel's data."""

    def body(a, b, index, out, a_smem, b_smem, loaded):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b.at[:, pl.ds(start_of(index[0]), n)], b_smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.store(out, _wgmma(a_smem, b_smem), optimized=False)

    buffers = [plgpu.SMEM(shape, jnp.float16) for shape in ((m, 32), (32, n))]
    kernel = plgpu.kernel(
        body,
        out_type=array((m, n), "float32"),
        scratch_types=[*buffers, plgpu.Barrier(num_arrivals=2)],
    )
    return _case(
        lambda a, b: kernel(a, b, jnp.array([24])),
        [(m, 32), (32, 200)],
        lambda a, b: a @ _window(b, int(start_of(24)), n),
    )


def sliding_window(start_of, how, k=24, gmem_columns=24, rows=64):
    """The Gram matrix of the `k` columns from `start_of(i)`, for each step i."""

    def body(x, out, tile, loaded):
        def step(i):
            plgpu.copy_gmem_to_smem(x.at[:, pl.ds(start_of(jnp.int32(i)), k)], tile, loaded)
            plgpu.barrier_wait(loaded)
            plgpu.store(out.at[i], _wgmma(tile, tile.T), optimized=False)

        _each_step(how, step)

    def reference(x):
        windows = (_window(x, start_of(i), k) for i in range(STEPS))
        return np.stack([window @ window.T for window in windows])

    kernel = plgpu.kernel(
        body,
        out_type=array((STEPS, rows, rows), "float32"),
        scratch_types=[plgpu.SMEM((rows, k), jnp.float16), plgpu.Barrier()],
        **_LAUNCHES.get(how, {}),
    )
    return _case(kernel, [(rows, gmem_columns)], reference)


def pipelined_copy(block, stages):
    """Passes an array through `emit_pipeline`, whose stages lie one block apart."""

    def body(x, out):
        def step(indices, tile):
            plgpu.copy_smem_to_gmem(tile, out.at[pl.ds(indices[0] * block, block)])
            plgpu.wait_smem_to_gmem(0)

        specs = [plgpu.BlockSpec((block,), lambda i: (i,))]
        plgpu.emit_pipeline(step, grid=(4,), max_concurrent_steps=stages, in_specs=specs)(x)

    shape = (4 * block,)
    return _case(plgpu.kernel(body, out_type=array(shape, "float16")), [shape], lambda x: x)


def multicast(rows):
    def body(x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x, tile, loaded, collective_axes="pair")
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(tile, out.at[jax.lax.axis_index("pair")])
        plgpu.wait_smem_to_gmem(0)

    shape = (rows, 16)
    kernel = plgpu.kernel(
        body,
        out_type=array((2, *shape), "float16"),
        scratch_types=[plgpu.SMEM(shape, jnp.float16), plgpu.Barrier()],
        cluster=(2,),
        cluster_names=("pair",),
    )
    return _case(kernel, [shape], lambda x: np.stack([x, x]))


def _short_tiles(shape):
    transforms = plgpu.TilingTransform((4, 64)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, jnp.float16, transforms=transforms)


def staged_products(m, how):
    """Writes each product out through its own stage of a swizzled buffer with 4-row tiles."""

    def body(a, b, out, out_smem, a_smem, b_smem, loaded):
        def step(i):
            plgpu.copy_gmem_to_smem(a.at[i], a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)
            plgpu.barrier_wait(loaded)
            plgpu.store(out_smem.at[i], _wgmma(a_smem, b_smem).astype(jnp.float16), optimized=False)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[i], out.at[i])
            plgpu.wait_smem_to_gmem(0)

        _each_step(how, step)

    operands = [plgpu.SMEM(shape, jnp.float16) for shape in ((m, 32), (32, 64))]
    scratch = [_short_tiles((STEPS, m, 64)), *operands, plgpu.Barrier(num_arrivals=2)]
    kernel = plgpu.kernel(body, out_type=array((STEPS, m, 64), "float16"), scratch_types=scratch)
    return _case(kernel, [(STEPS, m, 32), (32, 64)], np.matmul)


def through_a_slice(first_row, by_tma):
    """Stores 64 rows at `first_row` of a buffer with 4-row tiles, and takes them out again."""

    def body(x, out, buffer):
        rows = buffer.at[pl.ds(first_row, 64)]
        value = plgpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.store(rows, value, optimized=False)
        plgpu.commit_smem()
        if by_tma:
            plgpu.copy_smem_to_gmem(rows, out)
            plgpu.wait_smem_to_gmem(0)
        else:
            value = plgpu.load(rows, layout=plgpu.Layout.WGMMA, optimized=False)
            plgpu.store(out, value, optimized=False)

    scratch = [_short_tiles((72, 64))]
    kernel = plgpu.kernel(body, out_type=array((64, 64), "float16"), scratch_types=scratch)
    return _case(kernel, [(64, 64)], lambda x: x)


def sliced_operand(size, operand, together):
    """Multiplies each half of one buffer. The second is fetched with the first, or meanwhile."""
    sliced, other = (2 * size, 64), (64, 64)

    def body(x, y, out, halves, whole, loaded):
        def fetch(rows, barrier):
            plgpu.copy_gmem_to_smem(x.at[rows], halves.at[rows], barrier)

        parts = [pl.ds(i * size, size) for i in range(2)]
        plgpu.copy_gmem_to_smem(y, whole, loaded.at[2])
        plgpu.barrier_wait(loaded.at[2])
        for i, rows in enumerate([slice(None)] if together else parts):
            fetch(rows, loaded.at[i])
        for i, rows in enumerate(parts):
            if not (together and i):
                plgpu.barrier_wait(loaded.at[i])
            half = halves.at[rows]
            product = _wgmma(half, whole) if operand == "lhs" else _wgmma(whole, half.T)
            plgpu.store(out.at[i], product, optimized=False)

    def reference(x, y):
        return np.stack([half @ y if operand == "lhs" else y @ half.T for half in np.split(x, 2)])

    scratch = [
        *(plgpu.SMEM(s, jnp.float16) for s in (sliced, other)),
        plgpu.Barrier(num_barriers=3),
    ]
    out = array((2, size, 64) if operand == "lhs" else (2, 64, size), "float32")
    return _case(
        plgpu.kernel(body, out_type=out, scratch_types=scratch), [sliced, other], reference
    )


def one_accumulator(op, n, transposed):
    """Adds up products with no wait between them. `transposed` says how each RHS is stored."""
    m, k = 128 if op == "tcgen05" else 64, 64
    shapes = [(m, k), *((n, k) if flag else (k, n) for flag in transposed)]

    def body(*refs):
        *arrays, out = refs[: len(shapes) + 1]
        (a, *others), loaded, tmem = refs[len(shapes) + 1 :]
        for source, buffer in zip(arrays, (a, *others), strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, loaded)
        plgpu.barrier_wait(loaded)
        factors = [b.T if flag else b for b, flag in zip(others, transposed, strict=True)]

        def add_up(acc):
            for b in factors:
                plgpu.wgmma(acc, a, b)
            return acc[...]

        if op == "wgmma":
            total = pl.run_scoped(add_up, plgpu.ACC((m, n), jnp.float32))
        else:
            acc, done = tmem
            for number, b in enumerate(factors):
                plgpu.tcgen05_mma(acc, a, b, accumulate=number > 0)
            plgpu.tcgen05_commit_arrive(done)
            plgpu.barrier_wait(done)
            total = plgpu.async_load_tmem(acc)
        plgpu.store(out, total, optimized=False)

    def kernel(*arrays):
        tmem = ()
        if op == "tcgen05":
            tmem = plgpu.TMEM((m, n), jnp.float32), plgpu.Barrier(orders_tensor_core=True)
        buffers = [plgpu.SMEM(shape, jnp.float16) for shape in shapes]
        scratch = [buffers, plgpu.Barrier(num_arrivals=len(shapes)), tmem]
        return plgpu.kernel(body, out_type=array((m, n), "float32"), scratch_types=scratch)(*arrays)

    def reference(a, *others):
        return sum(a @ (b.T if flag else b) for b, flag in zip(others, transposed, strict=True))

    return _case(kernel, shapes, reference, BLACKWELL if op == "tcgen05" else HOPPER)


def chained(m, dtype):
    """Two tcgen05 products, of which the second takes the first's result from SMEM."""

    def body(a, b, c, out, a_smem, b_smem, c_smem, middle, first, second, loaded, done):
        for source, buffer in ((a, a_smem), (b, b_smem), (c, c_smem)):
            plgpu.copy_gmem_to_smem(source, buffer, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.tcgen05_mma(first, a_smem, b_smem.T, done, accumulate=False)
        plgpu.barrier_wait(done)
        middle[...] = plgpu.async_load_tmem(first).astype(jnp.float32).astype(jnp.float16)
        plgpu.commit_smem()
        plgpu.tcgen05_mma(second, middle, c_smem, done, accumulate=False)
        plgpu.barrier_wait(done)
        out[...] = plgpu.async_load_tmem(second)

    def kernel(a, b, c):
        arrays = a.astype(dtype), b.astype(dtype), c
        scratch = [
            *(plgpu.SMEM(x.shape, x.dtype) for x in arrays),
            plgpu.SMEM((m, 64), jnp.float16),
            *(plgpu.TMEM((m, 64), type_) for type_ in (jnp.int32, jnp.float32)),
            plgpu.Barrier(num_arrivals=3),
            plgpu.Barrier(orders_tensor_core=True),
        ]
        return plgpu.kernel(body, out_type=array((m, 64), "float32"), scratch_types=scratch)(
            *arrays
        )

    return _case(kernel, [(m, 64), (64, 64), (64, 64)], lambda a, b, c: a @ b.T @ c, BLACKWELL)
