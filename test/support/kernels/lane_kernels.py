"""Legal kernels that compile under both semantics, and between them use each kind of statement."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes.core import releases
from support.case import BLACKWELL, HOPPER, Case, array, compiler_params, swizzled
from support.kernels import both_semantics, sparse
from support.kernels.both_semantics import has_rules
from support.kernels.transfers import Swap

WGMMA = plgpu.Layout.WGMMA
TILE = (64, 64)


def _case(body, inputs, outputs, scratch, lane, arch=HOPPER, **options):
    params = compiler_params(lane)
    kernel = plgpu.kernel(
        body, out_type=outputs, scratch_types=scratch, compiler_params=params, **options
    )
    return Case(kernel, tuple(inputs), arch)


def _integers(shape, dtype, limit=4):
    return np.random.default_rng(0).integers(-limit, limit + 1, shape).astype(jnp.dtype(dtype))


def _load(ref, layout=WGMMA):
    return plgpu.load(ref, layout=layout, optimized=False)


def _store(ref, value):
    plgpu.store(ref, value, optimized=False)


def reductions(lane, table):
    """A row repeats one edge value, or has it among ones, so that few sums have to round."""
    dtypes = list(dict.fromkeys(dtype for types in table.values() for dtype in types))
    parts = (name.partition("reduce_") for name in table if has_rules(name))
    functions = [
        getattr(plgpu, kind) if is_pallas else getattr(lax, f"reduce_{kind}")
        for is_pallas, _, kind in parts
    ]

    def body(*refs):
        for source, out in zip(refs[: len(dtypes)], refs[len(dtypes) :], strict=True):
            for row, function in enumerate(functions):
                _store(out.at[row], function(_load(source), (1,)))

    def rows(dtype):
        values = np.zeros((64, 8), jnp.dtype(dtype))
        values[:] = np.resize([1, -1, 1, -1], 8).astype(values.dtype)
        values[:, 3] = np.resize(both_semantics.edge_values(dtype), 64)
        values[:32] = np.resize(both_semantics.edge_values(dtype), 32)[:, None]
        return values

    outputs = [array((len(functions), 64), dtype) for dtype in dtypes]
    return _case(body, map(rows, dtypes), outputs, [], lane)


def values(lane):
    """Shapes, control flow and atomics."""

    @jax.custom_jvp
    def doubled(x):
        return x + x

    doubled.defjvp(lambda primals, tangents: (doubled(*primals), doubled(*tangents)))
    twice = doubled if has_rules("custom_jvp_call") else doubled.fun

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct((64, 16), jnp.int32, WGMMA)
    )
    def at_least_minus_one(_, x):
        return x.max(x * 0 - 1)

    def body(matrix, vector, out, flat):
        x, first = _load(matrix), vector[pl.multiple_of(lax.axis_index("block") * 2, 2)]
        columns = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=WGMMA)
        sums = plgpu.layout_cast(lax.broadcast_in_dim(x.sum(1), x.shape, (0,)), WGMMA)
        results = [
            jnp.where(columns < 5, x, sums) * first,
            jnp.concatenate([x[:, 8:], x[:, :8]], 1) if has_rules("concatenate") else x,
            lax.fori_loop(-2, 3, lambda i, y: y * 2 + i, x),
            lax.while_loop(lambda s: s[0] * s[0] < 9, lambda s: (s[0] + 1, s[1] - x), (-2, x))[1],
            lax.cond(first < 0, lambda: x + 1, lambda: x - 1),
            at_least_minus_one(lax.optimization_barrier(twice(x))),
        ]
        for row, result in enumerate(results):
            _store(out.at[row], result)
        atomics = ("add", "min", "max", "and", "or", "xor")
        for row, name in enumerate(atomics, len(results)):
            _store(out.at[row], sums)
            getattr(plgpu, f"atomic_{name}")(out.at[row], x, **_unoptimized(plgpu.atomic_add))
        flat[0] = lax.squeeze(vector[...].reshape(1, 256), (0,))
        flat[1] = jnp.full(256, vector[...].max())

    inputs = _integers((64, 16), "int32", 99), _integers(256, "int32", 99)
    outputs = array((12, 64, 16), "int32"), array((2, 256), "int32")
    return _case(body, inputs, outputs, [], lane, grid=(1,), grid_names=("block",))


def _unoptimized(function):
    return {"optimized": False} if "optimized" in function.__code__.co_varnames else {}


def hopper(lane):
    """Copies, views of buffers, and the MMAs in registers."""
    operand = plgpu.SMEM(TILE, jnp.float16, transforms=swizzled(128, "float16"))

    def body(a, b, out, flat_out, a_smem, b_smem, plain, union, loaded, arrived):
        plgpu.async_prefetch(b)
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b.at[pl.ds(8 * lax.axis_index("block") - 8, 64)], b_smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.barrier_arrive(arrived)
        plgpu.barrier_wait(arrived)

        def from_zero(acc):
            plgpu.wgmma(acc, a_smem, b_smem.T)
            return acc[...]

        def onto(acc):
            acc[...] = acc[...] + 1
            plgpu.wgmma(acc, _load(a), b_smem)

        product = pl.run_scoped(from_zero, plgpu.ACC(TILE, jnp.float32))
        _store(plain, pl.run_state(onto)(plgpu.ACC.init(product)))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(plain, out.at[0])
        matrix, flat = union
        _store(matrix, product)
        flat_out[0] = flat[...]
        # JAX 0.10 cannot infer the transforms of a view with fewer dimensions.
        reshaped = plain.reshape(64 * 64) if releases.NUMBERS >= (0, 11) else flat
        flat_out[1] = reshaped[...]
        plgpu.wait_smem_to_gmem(0)
        if hasattr(plgpu, "mma"):
            lhs = _load(a, plgpu.Layout.MMA_LHS(jnp.float16))
            rhs = _load(b.T, plgpu.Layout.MMA_RHS(jnp.float16))
            zeros = plgpu.layout_cast(jnp.zeros(TILE), plgpu.Layout.MMA_ACC(jnp.float16))
            product = plgpu.mma(zeros, lhs, rhs)
        _store(out.at[1], product)

    plain = plgpu.SMEM(TILE, jnp.float32)
    union = plgpu.RefUnion(plain, plgpu.SMEM((64 * 64,), jnp.float32))
    scratch = [operand, operand, plain, union, plgpu.Barrier(num_arrivals=2), plgpu.Barrier()]
    inputs = _integers((2, *TILE), "float16")
    outputs = array((2, *TILE), "float32"), array((2, 64 * 64), "float32")
    return _case(body, inputs, outputs, scratch, lane, grid=(1,), grid_names=("block",))


def blackwell(lane):
    """TMEM, and an MMA that one warp issues."""
    shape = (128, 64)

    def body(a, b, out, a_smem, b_smem, acc, loaded, done):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.async_store_tmem(acc, _load(a, plgpu.Layout.TCGEN05).astype(jnp.float32))
        plgpu.commit_tmem()

        def multiply():
            plgpu.tcgen05_mma(acc, a_smem, b_smem, accumulate=True)
            plgpu.tcgen05_commit_arrive(done)

        plgpu.warp_map(lambda warp: pl.when(warp == 1)(multiply))

        plgpu.barrier_wait(done)
        _store(out, plgpu.async_load_tmem(acc))

    operand = functools.partial(plgpu.SMEM, dtype=jnp.float16, transforms=swizzled(128, "float16"))
    scratch = [operand(shape), operand(TILE), plgpu.TMEM(shape, jnp.float32)]
    scratch += [plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=True)]
    inputs = _integers(shape, "float16"), _integers(TILE, "float16")
    return _case(body, inputs, array(shape, "float32"), scratch, lane, BLACKWELL)


def _with_example(case):
    inputs, _ = case.example(np.random.default_rng(0))
    return Case(case.fn, tuple(inputs), case.arch)


def sparse_mma(lane):
    options = {"lane": True} if lane else {}
    return _with_example(sparse.single(m=128, n=32, swizzle=64, **options))


def remote_maximum(lane):
    swap = Swap((64, 32), "int32", WGMMA, (8, 32), 128, atomic="max", lane=lane)
    return _with_example(swap.case())
