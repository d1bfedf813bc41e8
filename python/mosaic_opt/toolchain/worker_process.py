"""The worker process: JAX's native pipeline, for a compile-only device.

    python worker_process.py PLUGIN MAJOR MINOR SOCKET

It receives serialized modules, and answers None or an error. The plugin prints the PTX. This is a
script on jaxlib alone, because importing JAX would take as long as compiling ten kernels.
Standard input is a pipe from the parent, which never writes to it.
"""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from jaxlib import _jax  # type: ignore[attr-defined]  # jaxlib ships no stub for it.
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import stablehlo

_KERNEL_HASH_BYTES = 32
# Only the compute capability reaches the kernel; XLA needs the rest for the call around it.
_DEVICE = """
    platform_name: "CUDA"
    device_description_str: "compile-only"
    gpu_device_info {{
      cuda_compute_capability {{ major: {} minor: {} feature_extension: {} }}
      core_count: 1
      threads_per_warp: 32
      threads_per_block_limit: 1024
      device_memory_size: 68719476736
    }}"""
# The kernel's module names its own arguments, so any operand will do.
_CALL = """
    func.func public @main(%operand: tensor<1xi32>) -> tensor<1xi32> {{
      %result = stablehlo.custom_call @mosaic_gpu_v2(%operand) {{
        api_version = 4 : i32,
        backend_config = {{
          module = "{module}", kernel_hash = "{hash}",
          skip_device_barrier = false, use_custom_barrier = false,
          uses_xla_collective_metadata = false
        }}
      }} : (tensor<1xi32>) -> tensor<1xi32>
      return %result : tensor<1xi32>
    }}"""


def _compile_only_device(plugin: str, major: int, minor: int) -> Any:
    api = _jax.load_pjrt_plugin("cuda", plugin, c_api=None)
    # Variants such as sm_90a begin with Hopper.
    variant = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    options = {"target_config": _DEVICE.format(major, minor, variant), "topology": "1x1x1"}
    return _jax.get_c_api_topology(api, "", options)._make_compile_only_devices()[0]


def _context() -> ir.Context:
    dialects, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(dialects)
    context.append_dialect_registry(dialects)
    stablehlo.register_dialect(context)
    return context


def _escaped(data: bytes) -> str:
    return "\\" + data.hex("\\")


def _compile(bytecode: bytes, device: Any) -> None:
    # The plugin prints nothing for a hash that it has seen.
    text = _CALL.format(module=_escaped(bytecode), hash=_escaped(os.urandom(_KERNEL_HASH_BYTES)))
    device.client.compile(
        ir.Module.parse(text, _context()),
        executable_devices=_jax.DeviceList((device,)),
        compile_options=_jax.CompileOptions(),
    )


def _serve(connection: Connection, device: Any) -> None:
    connection.send(None)
    while True:
        bytecode, failure = connection.recv_bytes(), None
        try:
            _compile(bytecode, device)
        except Exception as error:
            failure = str(error)
        ctypes.CDLL(None).fflush(None)
        connection.send(failure)


def _end_with_parent(folder: str) -> None:
    """Leaves nothing behind, even if that is killed."""
    os.read(0, 1)
    # A ptxas that still runs may add a file while the folder is being emptied.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    plugin, (major, minor, socket) = sys.argv[1], map(int, sys.argv[2:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.chdir(folder := os.environ["TMPDIR"])  # MOSAIC_GPU_CUDA_ROOT is relative to it.
    watcher = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    watcher.start()
    device = _compile_only_device(plugin, major, minor)
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(socket), device)
    watcher.join()  # The parent is gone, and the watcher is about to notice.
