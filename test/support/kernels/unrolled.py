"""Kernels whose number of ops grows in step with `steps`."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, swizzled


def _one_step(a, b, step, acc, a_smem, b_smem, loaded):
    columns = pl.ds(step * a_smem.shape[1], a_smem.shape[1])
    plgpu.copy_gmem_to_smem(a.at[:, columns], a_smem, loaded)
    plgpu.copy_gmem_to_smem(b.at[columns], b_smem, loaded)
    plgpu.barrier_wait(loaded)
    plgpu.wgmma(acc, a_smem, b_smem)
    plgpu.wgmma_wait(0)


def matmul(steps, m=64, n=64, k=64, swizzle=128, shared=True):
    """Unless they are `shared`, each step has buffers and a result of its own."""
    transforms = swizzled(swizzle, "float16")

    def buffers():
        shapes = (m, k), (k, n)
        return [plgpu.SMEM(shape, jnp.float16, transforms=transforms) for shape in shapes]

    def body(a, b, out, loaded):
        def multiply(some_steps, target, acc, *smem):
            for step in some_steps:
                _one_step(a, b, step, acc, *smem, loaded)
            target[...] = acc[...]

        for i, group in enumerate(groups):
            pl.run_scoped(
                lambda *refs, group=group, i=i: multiply(group, out.at[i], *refs),
                plgpu.ACC((m, n), jnp.float32),
                *buffers(),
            )

    def example(rng):
        a, b = examples.like(rng, *args)
        parts = [slice(group[0] * k, (group[-1] + 1) * k) for group in groups]
        return [a, b], jnp.stack([examples.wide(a)[:, p] @ examples.wide(b)[p] for p in parts])

    groups = [range(steps)] if shared else [[step] for step in range(steps)]
    kernel = plgpu.kernel(
        body,
        out_type=array((len(groups), m, n), "float32"),
        scratch_types=[plgpu.Barrier(num_arrivals=2)],
    )
    args = array((m, steps * k), "float16"), array((steps * k, n), "float16")
    return Case(kernel, args, HOPPER, example)


def transfers(steps, count=30):
    """Each block of a pair sends `steps` small values to the other."""

    def body(x, out, inbox, received, ready):
        me = jax.lax.axis_index("block")
        for step in range(steps):
            plgpu.commit_smem()
            plgpu.barrier_arrive(ready)
            plgpu.barrier_wait(ready)
            peer = {"cluster_idx": 1 - me, "cluster_dim": "block"}
            plgpu.async_store_smem(x[me, step], inbox, received, **peer)
            plgpu.barrier_wait(received)
            out[me, step] = inbox[...]

    values = array((2, steps, count), "float32")
    scratch = [
        plgpu.SMEM((count,), jnp.float32),
        plgpu.Barrier(),
        plgpu.ClusterBarrier(collective_axes=("block",)),
    ]
    kernel = plgpu.kernel(
        body, out_type=values, scratch_types=scratch, cluster=(2,), cluster_names=("block",)
    )

    def example(rng):
        [x] = examples.like(rng, values)
        return [x], x[::-1]

    return Case(kernel, (values,), HOPPER, example)
