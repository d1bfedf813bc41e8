"""Kernels as they are written for Hopper, each of which leans on another habit of `wgmma`."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, compiler_params

F32 = jnp.float32
K, STEPS = 32, 5


def _over_k(run, m, n, reference=lambda products: sum(products), delay_release=0, **options):
    """`run` gets a function that runs a pipeline over K with a given step, and gives the result."""
    operands = array((m, STEPS * K), "float16"), array((STEPS * K, n), "float16")
    specs = [
        plgpu.BlockSpec((m, K), lambda i: (0, i), delay_release=delay_release),
        plgpu.BlockSpec((K, n), lambda i: (i, 0), delay_release=delay_release),
    ]

    def example(rng):
        a, b = inputs = examples.like(rng, *operands)
        parts = zip(np.split(examples.wide(a), STEPS, 1), np.split(b, STEPS), strict=True)
        return inputs, reference([x @ y for x, y in parts])

    def body(a, b, out):
        def pipeline(step, carry=None):
            settings = {"in_specs": specs, "max_concurrent_steps": 2, "init_carry": carry}
            return plgpu.emit_pipeline(step, grid=(STEPS,), **settings)(a, b)

        run(pipeline, out)

    result = array(example(np.random.default_rng(0))[1].shape, "float32")
    kernel = plgpu.kernel(body, out_type=result, compiler_params=compiler_params(**options))
    return Case(kernel, operands, HOPPER, example)


def matmul(m=128, n=64, wait=1, epilogue=lambda x: x, **options):
    """Without a `wait`, it counts on each `wgmma` to wait for the one before."""

    def run(pipeline, out):
        def accumulate(acc):
            def step(_, a, b):
                plgpu.wgmma(acc, a, b)
                if wait is not None:
                    plgpu.wgmma_wait(wait)

            pipeline(step)
            return acc[...]

        plgpu.store(out, epilogue(pl.run_scoped(accumulate, plgpu.ACC((m, n)))), optimized=False)

    def reference(products):
        return np.asarray(epilogue(sum(products)))

    return _over_k(run, m, n, reference, **{"delay_release": int(wait != 0), **options})


def stores_halves(n=64):
    """The epilogue of JAX's own matmul."""

    def run(pipeline, out):
        def accumulate(acc, staged):
            pipeline(lambda _, a, b: (plgpu.wgmma(acc, a, b), plgpu.wgmma_wait(0))[1])
            doubled = 2 * acc[...]
            for first in (0, 64):
                staged[...] = doubled[first : first + 64]
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staged, out.at[first : first + 64])
                plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(accumulate, plgpu.ACC((128, n)), plgpu.SMEM((64, n), F32))

    return _over_k(run, 128, n, lambda products: 2 * sum(products))


def reads_while_the_next_runs(m=64, n=64):
    """As FlashAttention-3 computes a softmax beside an MMA."""

    def run(pipeline, out):
        def accumulate(total):
            def step(_, a, b, largest):
                def scores(acc):
                    plgpu.wgmma(acc, a, b)
                    plgpu.wgmma(total, a, b)
                    plgpu.wgmma_wait(1)
                    return plgpu.wgmma_accumulator_load(acc, wait_n=None)

                return jnp.maximum(largest, pl.run_scoped(scores, plgpu.ACC((m, n))))

            return pipeline(step, jnp.zeros((m, n), F32)) + total[...]

        plgpu.store(out, pl.run_scoped(accumulate, plgpu.ACC((m, n))), optimized=False)

    def reference(products):
        return np.max([*products, np.zeros((m, n))], axis=0) + sum(products)

    return _over_k(run, m, n, reference, delay_release=1)


def rescales(m=64, n=64):
    """As attention does, with an LHS in registers."""

    def run(pipeline, out):
        def step(_, a, b, carried):
            lhs = a[...]
            plgpu.commit_smem()
            multiply = pl.run_state(lambda acc: plgpu.wgmma(acc, lhs, b))
            return multiply(plgpu.ACC.init(carried / 2))

        first = plgpu.layout_cast(jnp.zeros((m, n), F32), plgpu.Layout.WGMMA)
        plgpu.store(out, pipeline(step, first), optimized=False)

    def reference(products):
        return sum(each / 2**age for age, each in enumerate(reversed(products)))

    return _over_k(run, m, n, reference)


def two_roles(n=256):
    """Warpgroup 0 only loads. The other two each fill half of TMEM, in branches of their own."""
    operands = array((128, K), "float16"), array((2, K, n), "float16")

    def body(a_gmem, b_gmem, out, a, b, loaded):
        def load():
            plgpu.copy_gmem_to_smem(a_gmem, a, loaded)
            plgpu.copy_gmem_to_smem(b_gmem, b, loaded)

        def multiply(half):
            def into(acc):
                plgpu.wgmma(acc, a, b.at[half])
                plgpu.store(out.at[half], acc[...] + half, optimized=False)

            plgpu.barrier_wait(loaded)
            pl.run_scoped(into, plgpu.ACC((128, n)))

        own = lax.axis_index("wg")
        pl.when(own == 0)(load)
        pl.when(own == 1)(lambda: multiply(0))
        pl.when(own == 2)(lambda: multiply(1))

    def example(rng):
        a, b = inputs = examples.like(rng, *operands)
        return inputs, examples.wide(a) @ b + np.arange(2)[:, None, None]

    scratch = [*(plgpu.SMEM(x.shape, x.dtype) for x in operands), plgpu.Barrier(num_arrivals=2)]
    kernel = plgpu.kernel(
        body,
        out_type=array((2, 128, n), "float32"),
        scratch_types=scratch,
        num_threads=3,
        thread_name="wg",
        compiler_params=compiler_params(),
    )
    return Case(kernel, operands, HOPPER, example)
