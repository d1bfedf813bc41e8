"""Valid kernels that use what a captured file has to record."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

from support.case import Case, array

VECTOR = array((128,), "float32")


def add_one(**options):
    def body(x, out):
        with jax.named_scope("add"):
            out[...] = x[...] + 1

    return Case(plgpu.kernel(body, out_type=VECTOR, **options), (VECTOR,))


def profiled():
    return add_one(compiler_params=plgpu.CompilerParams(profile_space=8, profile_dir="."))


def in_place_with_semaphore():
    """Aliases its input with its output, and has a zeroed semaphore in GMEM."""

    def fn(x):
        reference = jax.new_ref(x)

        def body(semaphore):
            pl.semaphore_signal(semaphore)
            pl.semaphore_wait(semaphore)
            reference[...] += 1

        plgpu.kernel(body, scratch_types=[plgpu.SemaphoreType.REGULAR])()
        return reference[...]

    return Case(fn, (VECTOR,))


def build_without_pallas():
    def body(context, x, out, scratch):
        tile, barrier = scratch
        context.async_copy(src_ref=x, dst_ref=tile, barrier=barrier)
        barrier.wait()
        (mgpu.FragmentedArray.load_strided(tile) + 1.0).store_untiled(out)

    scratch = (VECTOR, mgpu.Barrier(arrival_count=1))
    with mlir.make_ir_context(), ir.Location.unknown():
        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), VECTOR, VECTOR, scratch)


def without_pallas():
    return Case(lambda x: build_without_pallas()(x), (VECTOR,))


def remote_store():
    """Writes to another GPU, so that its lowering depends on the number of peers."""

    def body(x, out, tile):
        tile[...] = x[...]
        plgpu.commit_smem()
        peer = 1 - jax.lax.axis_index("gpus")
        plgpu.copy_smem_to_gmem(tile, plgpu.remote_ref(out, {"gpus": peer}))
        plgpu.wait_smem_to_gmem(0)

    kernel = plgpu.kernel(body, out_type=VECTOR, scratch_types=[plgpu.SMEM((128,), jnp.float32)])
    mesh = jax.sharding.AbstractMesh((2,), ("gpus",))
    fn = jax.shard_map(kernel, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return Case(fn, (VECTOR.update(sharding=jax.sharding.NamedSharding(mesh, jax.P())),))


def dead_fault():
    """An illegal transfer that JAX folds away."""

    def body(x, out, inbox, received):
        @pl.when(jnp.int32(1) > 2)
        def _():
            small = x[:30]
            plgpu.async_store_smem(small, inbox, received, cluster_idx=0, cluster_dim="block")

        out[...] = x[...]

    scratch = [plgpu.SMEM((30,), jnp.float32), plgpu.Barrier()]
    options = {"cluster": (2,), "cluster_names": ("block",)}
    return Case(plgpu.kernel(body, out_type=VECTOR, scratch_types=scratch, **options), (VECTOR,))
