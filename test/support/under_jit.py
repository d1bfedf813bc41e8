"""Compiles kernels with plain `jax.jit` for a compile-only device, and prints their PTX.

    python -m support.under_jit NAME...

The valid kernels of the catalog go through unmodified JAX, and the fixable ones through
`mosaic_opt.enable(legalize=True)`. It is a process of its own because JAX's CUDA plugin
compiles for one architecture only, and prints to file descriptor 1.
"""

import contextlib
import functools
import os
import sys
from unittest import mock

import jax
from jax.experimental import topologies

import mosaic_opt
from mosaic_opt.toolchain.packages import find_ptxas
from mosaic_passes import TARGETS
from support import catalog

MARKER = "\n=== kernel "


@functools.cache
def compile_only_device(target):
    major, minor = target.capability
    description = (
        f'platform_name: "CUDA" device_description_str: "{target.device_kind}" gpu_device_info {{'
        f" cuda_compute_capability {{ major: {major} minor: {minor}"
        f" feature_extension: ACCELERATED_FEATURES }} core_count: {target.sm_count}"
        " threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048"
        " block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535"
        " shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448"
        " shared_memory_per_core: 233472 registers_per_block_limit: 65536"
        " registers_per_core_limit: 65536 fpus_per_core: 128 clock_rate_ghz: 1.9"
        " device_memory_size: 80000000000 memory_bandwidth: 3000000000000 l2_cache_size: 50000000 }"
    )
    options = {"target_config": description, "topology": "1x1x1"}
    return topologies.get_topology_desc(platform="cuda", **options).devices[0]


def use_wheel_ptxas():
    ptxas = find_ptxas()
    os.environ["CUDA_HOME"] = str(ptxas.parents[1])
    os.environ["PATH"] = f"{ptxas.parent}{os.pathsep}{os.environ['PATH']}"


@contextlib.contextmanager
def on_absent_gpu(case):
    """Gives the case's arguments, placed on a compile-only device."""
    gpu = compile_only_device(TARGETS[case.arch])
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([gpu], ("gpu",)), jax.P())
    with (
        mock.patch("jax.extend.backend.get_default_device", return_value=gpu),
        mock.patch("jax.devices", return_value=[gpu]),
        mock.patch("jax.local_devices", return_value=[gpu]),
    ):
        yield [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in case.args]


def main(*names):
    use_wheel_ptxas()
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    for name in names:
        print(f"{MARKER}{name}", flush=True)
        case = catalog.VALID.get(name) or catalog.FIXABLE[name]
        with (
            on_absent_gpu(case) as args,
            mosaic_opt.enable(legalize=True)
            if name in catalog.FIXABLE
            else contextlib.nullcontext(),
        ):
            lowered = jax.jit(case.fn).lower(*args)
        lowered.compile()


if __name__ == "__main__":
    main(*sys.argv[1:])
