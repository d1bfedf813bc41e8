"""The worker process: JAX's native pipeline, for a compile-only device.

    python -m mosaic_opt.jax_internals.native ARCH SOCKET

It receives serialized modules, and answers None or an error. The plugin prints the PTX.
"""

import ctypes
import os
import resource
import sys
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic import gpu  # noqa: F401  Tells the plugin where its run time is.

from mosaic_passes import TARGETS, Target

_KERNEL_HASH_BYTES = 32


def _compile_only_device(target: Target) -> Any:
    major, minor = target.capability
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{target.device_kind}"
        gpu_device_info {{
          cuda_compute_capability {{
            major: {major} minor: {minor} feature_extension: ACCELERATED_FEATURES
          }}
          core_count: {target.sm_count}
          shared_memory_per_block_optin: {target.smem_bytes}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          device_memory_size: {2**36}
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def _compile(bytecode: bytes, device: Any) -> None:
    # The module names its own arguments, so any operand will do.
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    dummy = jax.ShapeDtypeStruct((1,), np.int32, sharding=sharding)

    def launch(operand: Any) -> Any:
        return jax.ffi.ffi_call("mosaic_gpu_v2", jax.ShapeDtypeStruct((1,), np.int32))(
            operand,
            module=bytecode,
            # The plugin prints nothing for a hash that it has seen.
            kernel_hash=os.urandom(_KERNEL_HASH_BYTES),
            skip_device_barrier=False,
            uses_xla_collective_metadata=False,
        )

    jax.jit(launch).lower(dummy).compile()


def serve(target: Target, connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    device = _compile_only_device(target)
    connection.send(None)
    while True:
        try:
            bytecode = connection.recv_bytes()
        except (EOFError, OSError):
            return
        failure = None
        try:
            _compile(bytecode, device)
        except Exception as error:
            failure = str(error)
        ctypes.CDLL(None).fflush(None)
        connection.send(failure)


if __name__ == "__main__":
    serve(TARGETS[sys.argv[1]], Connection(int(sys.argv[2])))
