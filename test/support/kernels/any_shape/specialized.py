"""Kernels whose warps or warpgroups have jobs of their own."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array
from support.kernels.any_shape.parts import halves, lazy_kernel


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

    kernel = lazy_kernel(body, array((2 * m, n), "float32"), num_threads=3, thread_name="wg")
    return Case(kernel, arch=HOPPER, **halves(m, n, k, steps, transpose_b=True))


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
    kernel = lazy_kernel(body, out_type, scratch, num_threads=2, thread_name="wg", **params)
    return Case(kernel, **halves(m, n, k, steps))
