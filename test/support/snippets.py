"""Runs a few lines of PTX in the simulator, once the real ptxas has accepted them."""

import functools
import math
import subprocess

import numpy as np

import mosaic_sim
from mosaic_opt.toolchain.packages import find_ptxas

_KERNEL = """.version 9.3
.target {arch}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{prelude}
.visible .entry snippet({parameters})
{{
.reg .pred %p<16>;
.reg .b8 %b<16>;
.reg .b16 %h<16>;
.reg .b32 %r<300>, %thread, %smem;
.reg .b64 %d<32>, %arg<8>, %own<8>, %map<4>;
.reg .b128 %q<4>;
mov.u32 %thread, %tid.x;
mov.u32 %smem, smem;
{setup}
{body}
}}
"""


@functools.cache
def assemble(ptx, arch):
    command = [find_ptxas(), f"-arch={arch}", "-O0", "--input-as-string", ptx, "-o", "/dev/null"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def run(
    body,
    *arrays,
    arch="sm_100a",
    threads=128,
    maps=None,
    prelude="",
    step_limit=10**6,
    lockstep=True,
    exact_mma=False,
    options=None,
    **launch,
):
    """Returns the arrays as the kernel leaves them. `launch` goes to `mosaic_sim.Launch`.

    `options` are further arguments of `Program.run`.

    `%arg0` is the address of the first array, and `%own0` that of its row `%thread`. `%smem` is
    the start of shared memory. `maps` turns the arrays' addresses into tensor maps, `%map0` on.
    """
    memory = mosaic_sim.GlobalMemory()
    arrays = [np.ascontiguousarray(array) for array in arrays]
    addresses = [
        memory.allocate(f"array {i}", array.nbytes, array.reshape(-1).view(np.uint8))
        for i, array in enumerate(arrays)
    ]
    values = [address.to_bytes(8, "little") for address in addresses]
    parameters, setup = [], []
    for i, array in enumerate(arrays):
        row = array.itemsize * math.prod(array.shape[1:])
        parameters.append(f".param .u64 array{i}")
        setup.append(f"ld.param.u64 %arg{i}, [array{i}];")
        setup.append(f"mad.wide.u32 %own{i}, %thread, {row}, %arg{i};")
    for i, tensor_map in enumerate(maps(*addresses) if maps else ()):
        values.append(tensor_map.encode())
        parameters.append(f".param .align 64 .b8 map{i}[128]")
        setup.append(f"mov.b64 %map{i}, map{i}; cvta.param.u64 %map{i}, %map{i};")
    ptx = _KERNEL.format(
        arch=arch,
        prelude=prelude,
        parameters=", ".join(parameters),
        setup="\n".join(setup),
        body=body,
    )
    assemble(ptx, arch)
    launch = mosaic_sim.Launch(values, block=(threads, 1, 1), **launch)
    settings = {"step_limit": step_limit, "lockstep": lockstep, "exact_mma": exact_mma}
    mosaic_sim.Program(ptx).run(launch, memory, **settings, **options or {})
    return [
        memory.contents(address).view(array.dtype).reshape(array.shape)
        for address, array in zip(addresses, arrays, strict=True)
    ]
