"""Stands in for the functions of JAX's run time that a kernel's host code calls."""

import functools
from collections.abc import Callable, Sequence

from mosaic_opt.launch.host_interpreter import HostMemory, run_host_function
from mosaic_opt.launch.tensor_maps import BUILDERS
from mosaic_sim import Launch, TensorMap, Unsupported

# With the argument that points at the kernel's parameters. JAX 0.12 calls the first.
_LAUNCHERS = {"mosaic_gpu_build_kernel_spec": -2, "mosaic_gpu_launch_kernel": -1}


def launch_of(
    host_code: str, buffers: Sequence[int], parameter_sizes: Sequence[int], sm_count: int
) -> Launch:
    """What `host_code` launches, given the addresses of the operands and then of the results."""
    memory, launches = HostMemory(), []
    table = memory.allocate(8 * len(buffers))
    memory.write(table, b"".join(address.to_bytes(8, "little") for address in buffers))

    def build_tensor_map(builder: Callable[..., TensorMap], address: int, *arguments: int) -> None:
        memory.write(address, builder(memory.integers, *arguments).encode())

    def launch(pointers_at: int, _handle: int, *arguments: int) -> None:
        gx, gy, gz, cx, cy, cz, bx, by, bz, smem_bytes = arguments[:10]
        pointers = memory.integers(arguments[pointers_at], len(parameter_sizes), 64)
        sources = zip(pointers, parameter_sizes, strict=True)
        parameters = [memory.read(pointer, size) for pointer, size in sources]
        cluster = cx or 1, cy or 1, cz or 1
        launches.append(
            Launch(parameters, (gx, gy, gz), (bx, by, bz), cluster, smem_bytes, sm_count)
        )

    externals: dict[str, Callable[..., None]] = {
        name: functools.partial(build_tensor_map, builder) for name, builder in BUILDERS.items()
    }
    externals |= {name: functools.partial(launch, at) for name, at in _LAUNCHERS.items()}
    run_host_function(host_code, table, memory, externals)
    if len(launches) != 1:
        raise Unsupported(f"the host code launches {len(launches)} kernels, not one")
    return launches[0]
