"""Kernels in which a pair of blocks works together."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array
from support.kernels.any_shape.parts import accumulated, halves, lazy_kernel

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

    kernel = lazy_kernel(body, array((2 * m, n), "float32"), scratch, **_PAIR)
    return Case(kernel, **halves(m, n, k, steps, transpose_b))


def multicast(m, n, k, transpose_b=False):
    """Two blocks, each with its rows of the LHS, fetch the RHS together."""

    def body(a, b, out, a_smem, b_smem, loaded):
        rows = pl.ds(jax.lax.axis_index("pair") * m, m)
        plgpu.copy_gmem_to_smem(a.at[rows], a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded, collective_axes="pair")
        plgpu.barrier_wait(loaded)
        rhs = b_smem.T if transpose_b else b_smem
        result = accumulated("wgmma", (m, n, k), "float16", lambda dot: dot(a_smem, rhs, True))
        plgpu.store(out.at[rows], result, optimized=False)

    def scratch():
        tiles = (m, k), (n, k) if transpose_b else (k, n)
        return [*(plgpu.SMEM(t, jnp.float16) for t in tiles), plgpu.Barrier(num_arrivals=2)]

    kernel = lazy_kernel(body, array((2 * m, n), "float32"), scratch, **_PAIR)
    return Case(kernel, arch=HOPPER, **halves(m, n, k, transpose_b=transpose_b))
