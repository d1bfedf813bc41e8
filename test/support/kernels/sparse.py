"""Kernels with 2:4-sparse tcgen05 MMAs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import Case, array, bits, compiler_params, swizzled


def _metadata(k, rows=128, **options):
    layout = plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT
    return plgpu.TMEM((rows, k // 2), jnp.uint2, layout=layout, **options)


def _metadata_tiles(k):
    return (1, k // 128, 128, 64)


def _bias(m, n, dtype):
    """Differs from row to row and from column to column."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, (m, n), axis) for axis in (0, 1))
    return (5 * rows - columns).astype(dtype)


def _inlined(value):
    """Gives `value`, after it has lost its padding and regained it."""
    layout = plgpu.Layout.WGMMA
    typed = plgpu.ShapeDtypeStruct(value.shape, value.dtype, layout)
    double = plgpu.inline_mgpu(arg_types=(layout,), return_type=typed)(lambda _, x: x + x)
    return double(value) - value


def _write_back(value, out_smem, out):
    out_smem[...] = value
    plgpu.wait_load_tmem()
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, out)
    plgpu.wait_smem_to_gmem(0)


def single(
    m=64,
    n=128,
    k=128,
    dtype="float16",
    acc_dtype="float32",
    swizzle=None,
    metadata_rows=128,
    metadata_slice=slice(None),
    transpose_a=False,
    a_in_tmem=False,
    bias=False,
    layout=None,
    spare_smem=0,
    spare_tmem=0,
    staged=False,
    **params,
):
    """One product. `bias` starts from a stored accumulator; `spare_*` use up memory.

    With `staged`, the result goes through an op that needs the author's shape.
    """
    transpose_b = bits(dtype) == 8
    a_shape = (k // 2, m) if transpose_a else (m, k // 2)
    b_shape = (n, k) if transpose_b else (k, n)

    def body(a, b, meta, out, *, out_smem, a_smem, b_smem, meta_smem, acc, meta_tmem, **more):
        plgpu.copy_gmem_to_smem(a, a_smem, more["loaded"])
        plgpu.copy_gmem_to_smem(b, b_smem, more["loaded"])
        plgpu.copy_gmem_to_smem(meta, meta_smem, more["loaded"])
        plgpu.barrier_wait(more["loaded"])
        plgpu.async_copy_sparse_metadata_to_tmem(meta_smem, meta_tmem)
        lhs, rhs = a_smem.T if transpose_a else a_smem, b_smem.T if transpose_b else b_smem
        if a_in_tmem:
            plgpu.async_store_tmem(more["a_tmem"], plgpu.load(a_smem, optimized=False))
            lhs = more["a_tmem"]
        if bias:
            plgpu.async_store_tmem(acc, _bias(m, n, acc_dtype))
        if bias or a_in_tmem:
            plgpu.commit_tmem()
        rows = meta_tmem if metadata_slice == slice(None) else meta_tmem.at[metadata_slice]
        plgpu.tcgen05_mma(acc, lhs, rhs, more["done"], a_sparse_metadata=rows, accumulate=bias)
        plgpu.barrier_wait(more["done"])
        result = plgpu.async_load_tmem(acc, layout=layout)
        _write_back(_inlined(result) if staged else result, out_smem, out)

    lane = params.get("lane")
    scratch = {
        "out_smem": plgpu.SMEM((m, n), acc_dtype, transforms=swizzled(lane and 128, acc_dtype)),
        "a_smem": plgpu.SMEM(a_shape, dtype, transforms=swizzled(swizzle, dtype)),
        "b_smem": plgpu.SMEM(b_shape, dtype, transforms=swizzled(swizzle, dtype)),
        "meta_smem": plgpu.SMEM(_metadata_tiles(k), jnp.uint2),
        "acc": plgpu.TMEM((m, n), jnp.dtype(acc_dtype), packed=False),
        "meta_tmem": _metadata(k, metadata_rows),
        "loaded": plgpu.Barrier(num_arrivals=3),
        "done": plgpu.Barrier(orders_tensor_core=True),
    }
    if a_in_tmem:
        scratch["a_tmem"] = plgpu.TMEM((m, k // 2), jnp.dtype(dtype), packed=True)
    if spare_smem:
        scratch["spare_smem"] = plgpu.SMEM((spare_smem,), jnp.int8)
    if spare_tmem:
        scratch["spare_tmem"] = plgpu.TMEM((128, spare_tmem), jnp.float32)
    kernel = plgpu.kernel(
        body,
        out_type=array((m, n), acc_dtype),
        scratch_types=scratch,
        compiler_params=compiler_params(**params),
    )
    args = array(a_shape, dtype), array(b_shape, dtype), array(_metadata_tiles(k), "uint2")
    example = examples.adjusted(
        examples.sparse_product(*args[:2], transpose_a, transpose_b, metadata_slice.start or 0),
        result=lambda product, *_: product + bias * np.asarray(_bias(m, n, "int32")),
    )
    return Case(kernel, args, example=example)


def pipelined(steps=4, dense_too=False):
    """Accumulates over K with `emit_pipeline`, and reads the result back in column slices."""
    m, n, k = 64, 128, 128

    def body(a, b, meta, out, out_smem, acc, meta_tmem, done):
        def step(indices, a_smem, b_smem, meta_smem):
            plgpu.async_copy_sparse_metadata_to_tmem(meta_smem, meta_tmem)
            accumulate = indices[0] > 0
            plgpu.tcgen05_mma(
                acc, a_smem, b_smem, a_sparse_metadata=meta_tmem, accumulate=accumulate
            )
            if dense_too:
                plgpu.tcgen05_mma(acc, a_smem, b_smem.at[: k // 2])
            plgpu.tcgen05_commit_arrive(done)
            plgpu.barrier_wait(done)

        in_specs = [
            plgpu.BlockSpec((m, k // 2), lambda i: (0, i)),
            plgpu.BlockSpec((k, n), lambda i: (i, 0)),
            plgpu.BlockSpec(_metadata_tiles(k), lambda i: (0, i, 0, 0)),
        ]
        plgpu.emit_pipeline(step, grid=(steps,), in_specs=in_specs, max_concurrent_steps=2)(
            a, b, meta
        )
        for half in (pl.ds(0, n // 2), pl.ds(n // 2, n // 2)):
            _write_back(plgpu.async_load_tmem(acc.at[:, half]), out_smem, out.at[:, half])

    scratch = [
        plgpu.SMEM((m, n // 2), jnp.float32),
        plgpu.TMEM((m, n), jnp.float32),
        _metadata(k),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    args = (
        array((m, steps * k // 2), "float16"),
        array((steps * k, n), "float16"),
        array(_metadata_tiles(steps * k), "uint2"),
    )

    def with_dense_part(product, a, b, _):
        first_halves = b.reshape(steps, 2, k // 2, n)[:, 0].reshape(-1, n)
        return product + dense_too * (examples.wide(a) @ examples.wide(first_halves))

    kernel = plgpu.kernel(body, out_type=array((m, n), "float32"), scratch_types=scratch)
    example = examples.adjusted(examples.sparse_product(*args[:2]), result=with_dense_part)
    return Case(kernel, args, example=example)


def warp_specialized(stages=2, steps=4):
    """One warp loads, one multiplies, and a second warpgroup reads the result back."""
    m, n, k = 64, 128, 128

    def body(
        a, b, meta, out, out_smem, a_smem, b_smem, meta_smem, acc, meta_tmem, full, free, done
    ):
        @pl.when(jax.lax.axis_index("wg") == 0)
        def _():
            @plgpu.warp_map
            def _(warp):
                @pl.when(warp == 0)
                def _():
                    @pl.loop(0, steps)
                    def _(i):
                        slot = jax.lax.rem(i, stages)
                        pl.when(i >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                        loaded = full.at[slot]
                        plgpu.copy_gmem_to_smem(a.at[:, pl.ds(i * 64, 64)], a_smem.at[slot], loaded)
                        plgpu.copy_gmem_to_smem(b.at[pl.ds(i * k, k)], b_smem.at[slot], loaded)
                        plgpu.copy_gmem_to_smem(meta.at[:, pl.ds(i, 1)], meta_smem.at[slot], loaded)

                @pl.when(warp == 1)
                def _():
                    @pl.loop(0, steps)
                    def _(i):
                        slot = jax.lax.rem(i, stages)
                        plgpu.barrier_wait(full.at[slot])
                        plgpu.async_copy_sparse_metadata_to_tmem(meta_smem.at[slot], meta_tmem)
                        operands = acc, a_smem.at[slot], b_smem.at[slot], free.at[slot]
                        plgpu.tcgen05_mma(*operands, a_sparse_metadata=meta_tmem, accumulate=i > 0)

                    plgpu.tcgen05_commit_arrive(done)

        @pl.when(jax.lax.axis_index("wg") == 1)
        def _():
            plgpu.barrier_wait(done)
            _write_back(plgpu.async_load_tmem(acc), out_smem, out)

    scratch = [
        plgpu.SMEM((m, n), jnp.float32),
        plgpu.SMEM((stages, m, k // 2), jnp.float16),
        plgpu.SMEM((stages, k, n), jnp.float16),
        plgpu.SMEM((stages, *_metadata_tiles(k)), jnp.uint2),
        plgpu.TMEM((m, n), jnp.float32),
        _metadata(k),
        plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        plgpu.Barrier(num_barriers=stages, orders_tensor_core=True),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    kernel = plgpu.kernel(
        body,
        out_type=array((m, n), "float32"),
        scratch_types=scratch,
        num_threads=2,
        thread_name="wg",
        compiler_params=compiler_params(auto_barriers=False),
    )
    return dataclasses.replace(pipelined(steps), fn=kernel)


def two_warpgroups(stacked=False, staged=False):
    """Each warpgroup multiplies its own 64 rows of one LHS buffer, into its own columns."""
    m, n, k = 64, 64, 128
    a_shape = (2, m, k // 2) if stacked else (2 * m, k // 2)

    def body(a, b, meta, out, a_smem, b_smem, meta_smem, accs, meta_tmem, loaded, done):
        me = jax.lax.axis_index("wg")

        @pl.when(me == 0)
        def _():
            for source, destination in ((a, a_smem), (b, b_smem), (meta, meta_smem)):
                plgpu.copy_gmem_to_smem(source, destination, loaded)

        plgpu.barrier_wait(loaded)
        acc, rows = accs.at[:, pl.ds(me * n, n)], meta_tmem.at[:, pl.ds(me * (k // 2), k // 2)]
        plgpu.async_copy_sparse_metadata_to_tmem(meta_smem.at[me], rows)
        lhs = a_smem.at[me] if stacked else a_smem.at[pl.ds(me * m, m)]
        plgpu.tcgen05_mma(acc, lhs, b_smem, done.at[me], a_sparse_metadata=rows, accumulate=False)
        plgpu.barrier_wait(done.at[me])
        result = plgpu.async_load_tmem(acc)
        out[me] = _inlined(result) if staged else result

    scratch = [
        plgpu.SMEM(a_shape, jnp.float16),
        plgpu.SMEM((k, n), jnp.float16),
        plgpu.SMEM((2, *_metadata_tiles(k)), jnp.uint2),
        plgpu.TMEM((m, 2 * n), jnp.float32),
        _metadata(2 * k),
        plgpu.Barrier(num_arrivals=3),
        plgpu.Barrier(num_barriers=2, orders_tensor_core=True),
    ]
    out_type = array((2, m, n), "float32")
    kernel = plgpu.kernel(
        body, out_type=out_type, scratch_types=scratch, num_threads=2, thread_name="wg"
    )
    args = array(a_shape, "float16"), array((k, n), "float16"), array(scratch[2].shape, "uint2")
    return Case(kernel, args, example=examples.sparse_halves(*args[:2]))


def collective(layout=None):
    """A pair of blocks, with 64 rows and half of N in each."""
    m, n, k = 64, 128, 128

    def body(a, b, meta, out, a_smem, b_smem, meta_smem, acc, meta_tmem, loaded, done):
        me = jax.lax.axis_index("pair")
        for source, destination, axis in ((a, a_smem, 0), (b, b_smem, 1), (meta, meta_smem, 0)):
            partition = plgpu.CopyPartition.PARTITIONED(axis)
            plgpu.copy_gmem_to_smem(
                source, destination, loaded, collective_axes="pair", leader_tracked=partition
            )

        @pl.when(me == 0)
        def _():
            plgpu.barrier_wait(loaded)
            plgpu.async_copy_sparse_metadata_to_tmem(meta_smem, meta_tmem, collective_axis="pair")
            options = {"a_sparse_metadata": meta_tmem, "collective_axis": "pair"}
            plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False, **options)

        plgpu.barrier_wait(done)
        plgpu.store(out.at[me], plgpu.async_load_tmem(acc, layout=layout), optimized=False)

    scratch = [
        plgpu.SMEM((m, k // 2), jnp.float16),
        plgpu.SMEM((k, n // 2), jnp.float16),
        plgpu.SMEM(_metadata_tiles(k), jnp.uint2),
        plgpu.TMEM((m, n), jnp.float32, collective=True),
        _metadata(k, collective=True),
        plgpu.Barrier(num_arrivals=3),
        plgpu.Barrier(orders_tensor_core=True),
    ]
    out_type = array((2, m, n), "float32")
    kernel = plgpu.kernel(
        body, out_type=out_type, scratch_types=scratch, cluster=(2,), cluster_names=("pair",)
    )
    args = (
        array((2 * m, k // 2), "float16"),
        array((k, n), "float16"),
        array((2, 1, 128, 64), "uint2"),
    )
    halves = examples.sparse_halves(*args[:2])
    example = examples.adjusted(halves, inputs=lambda a, b, meta: (a, b, meta[:, 0]))
    return Case(kernel, args, example=example)
