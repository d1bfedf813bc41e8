"""Kernels of many statements that share nothing, each with a fault of its own."""

import types

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import BLACKWELL, HOPPER, Case, array, swizzled

_LINES_APART = 1000


def written_again(function, number):
    """As if its text stood in the file once more, so that its statements are others."""
    code = function.__code__
    moved = code.replace(co_firstlineno=code.co_firstlineno + number * _LINES_APART)
    return types.FunctionType(moved, function.__globals__, closure=function.__closure__)


def products(
    count, op="wgmma", shape=lambda i: (24, 16, 16), arch=None, is_loop=False, then=lambda x: x
):
    """`shape` gives each M, N and K. With `is_loop`, one statement is unrolled instead."""
    shapes = [shape(i) for i in range(count)]
    m, n, k = map(max, zip(*shapes, strict=True))

    def multiply(a, b, out, loaded, done, a_smem, b_smem, *acc):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        if op == "wgmma":
            plgpu.wgmma(*acc, a_smem, b_smem)
            out[...] = then(acc[0][...])
        elif op == "tcgen05":
            plgpu.tcgen05_mma(*acc, a_smem, b_smem, done, accumulate=False)
            plgpu.barrier_wait(done)
            out[...] = then(plgpu.async_load_tmem(*acc))
            plgpu.wait_load_tmem()
        else:
            out[...] = then(jnp.dot(a_smem[...], b_smem[...], preferred_element_type=jnp.float32))

    def body(a, b, out, loaded, done):
        for i, (m, n, k) in enumerate(shapes):
            statement = written_again(multiply, 0 if is_loop else i)
            views = a.at[i, :m, :k], b.at[i, :k, :n], out.at[i, :m, :n]
            acc = {"wgmma": plgpu.ACC, "tcgen05": plgpu.TMEM}.get(op)
            pl.run_scoped(
                lambda *refs, run=statement, views=views: run(*views, loaded, done, *refs),
                plgpu.SMEM((m, k), jnp.float16),
                plgpu.SMEM((k, n), jnp.float16),
                *([acc((m, n), jnp.float32)] if acc else []),
            )

    def in_windows(a, b):
        out, inside = kernel(a, b), np.zeros((count, m, n), bool)
        for i, (rows, columns, _) in enumerate(shapes):
            inside[i, :rows, :columns] = True
        return jnp.where(inside, out, 0)

    def example(rng):
        a, b = examples.like(rng, *args)
        expected = np.zeros((count, m, n), np.float32)
        for i, (rows, columns, depth) in enumerate(shapes):
            lhs, rhs = a[i, :rows, :depth], b[i, :depth, :columns]
            expected[i, :rows, :columns] = then(examples.wide(lhs) @ examples.wide(rhs))
        return [a, b], expected

    barriers = [plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=op == "tcgen05")]
    kernel = plgpu.kernel(body, out_type=array((count, m, n), "float32"), scratch_types=barriers)
    args = array((count, m, k), "float16"), array((count, k, n), "float16")
    return Case(in_windows, args, arch or (BLACKWELL if op == "tcgen05" else HOPPER), example)


def unlike_shapes(i):
    """No two of the first hundred are the same."""
    return 9 + i // 2, 16 + 16 * (i % 2), 16


def copies(count, rows=8, columns=30):
    """Each statement takes a matrix through SMEM. By default, its rows are too odd for TMA."""

    def move(source, target, loaded, smem):
        plgpu.copy_gmem_to_smem(source, smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(smem, target)
        plgpu.wait_smem_to_gmem(0)

    def body(x, out, loaded):
        for i in range(count):
            views = (ref.at[i, :, :columns] for ref in (x, out))
            pl.run_scoped(
                lambda smem, i=i, views=views: written_again(move, i)(*views, loaded, smem),
                plgpu.SMEM((rows, columns), jnp.float32),
            )

    def example(rng):
        [x] = examples.like(rng, values)
        return [x], x[..., :columns]

    values = array((count, rows, 2 * columns + 1 if columns % 4 else 2 * columns), "float32")
    kernel = plgpu.kernel(body, out_type=values, scratch_types=[plgpu.Barrier()])
    return Case(lambda x: kernel(x)[..., :columns], (values,), HOPPER, example)


def casts_to_bool(count):
    def select(x, out):
        out[...] = jnp.where(x[...].astype(bool), 3, 5)

    def body(x, out):
        for i in range(count):
            written_again(select, i)(x.at[i], out.at[i])

    def example(rng):
        x = rng.integers(0, 4, values.shape, np.int32)
        return [x], np.where(x, 3, 5)

    values = array((count, 128), "int32")
    return Case(plgpu.kernel(body, out_type=values), (values,), HOPPER, example)


def each_with_scratch(count, statement, scratch, inputs, result, reference, arch=HOPPER):
    """Runs `statement(*inputs, result, barrier, *scratch)` on each index of stacked arrays."""

    def body(*refs):
        *arrays, loaded = refs
        for i in range(count):
            run, views = written_again(statement, i), [ref.at[i] for ref in arrays]
            pl.run_scoped(lambda *own, run=run, views=views: run(*views, loaded, *own), *scratch)

    def example(rng):
        arrays = examples.like(rng, *args)
        return arrays, np.stack([reference(*(each[i] for each in arrays)) for i in range(count)])

    *args, out = (array((count, *each.shape), each.dtype) for each in (*inputs, result))
    kernel = plgpu.kernel(body, out_type=out, scratch_types=[plgpu.Barrier()])
    return Case(kernel, tuple(args), arch, example)


def _load(loaded, *pairs):
    for source, smem in pairs:
        plgpu.copy_gmem_to_smem(source, smem, loaded)
        plgpu.barrier_wait(loaded)


def byte_products(count, dtype="int8"):
    """The RHS is not K-major, as 8-bit types have to be."""

    def multiply(a, b, out, loaded, acc, a_smem, b_smem):
        _load(loaded, (a, a_smem), (b, b_smem))
        plgpu.wgmma(acc, a_smem, b_smem)
        out[...] = acc[...]

    def reference(a, b):
        return a.astype(np.int32) @ b.astype(np.int32)

    inputs, sums = [array((64, 32), dtype), array((32, 32), dtype)], array((64, 32), "int32")
    scratch = [plgpu.ACC(sums.shape, sums.dtype), *(plgpu.SMEM(x.shape, x.dtype) for x in inputs)]
    return each_with_scratch(count, multiply, scratch, inputs, sums, reference)


def squares(count):
    """Both operands are one view."""

    def square(a, out, loaded, acc, smem):
        _load(loaded, (a, smem))
        plgpu.wgmma(acc, smem, smem)
        out[...] = acc[...]

    def reference(a):
        return examples.wide(a) @ examples.wide(a)

    a, sums = array((64, 64), "float16"), array((64, 64), "float32")
    scratch = [plgpu.ACC(sums.shape, sums.dtype), plgpu.SMEM(a.shape, a.dtype)]
    return each_with_scratch(count, square, scratch, [a], sums, reference)


def loads_between_tiles(count):
    def move(x, out, loaded, smem):
        plgpu.copy_gmem_to_smem(x.at[3:67], smem, loaded)
        plgpu.barrier_wait(loaded)
        out[...] = plgpu.layout_cast(smem[...], plgpu.Layout.WGMMA)
        plgpu.commit_smem()

    x, window = array((72, 32), "float32"), array((64, 32), "float32")
    scratch = [plgpu.SMEM(window.shape, window.dtype, transforms=swizzled(128, "float32"))]
    return each_with_scratch(count, move, scratch, [x], window, lambda x: x[3:67])


def unaligned_loads(count):
    def move(x, out, loaded):
        out[...] = plgpu.load(x.at[:, 1:17], layout=plgpu.Layout.WGMMA, optimized=False)

    x, window = array((64, 32), "float32"), array((64, 16), "float32")
    return each_with_scratch(count, move, [], [x], window, lambda x: x[:, 1:17])


def overhanging_stores(count):
    """The second half of each store lies beyond the end of its row."""

    def move(x, out, loaded, smem):
        _load(loaded, (x, smem))
        for start in (0, 64):
            plgpu.copy_smem_to_gmem(smem, out.at[pl.ds(jnp.int32(start), 64)])
        plgpu.wait_smem_to_gmem(0)

    x, row = array((64,), "float32"), array((96,), "float32")
    scratch = [plgpu.SMEM(x.shape, x.dtype)]
    return each_with_scratch(count, move, scratch, [x], row, lambda x: np.tile(x, 2)[:96])
