"""Finds JAX, its CUDA plugin and the ptxas wheel that goes with that."""

import contextlib
import functools
import importlib.metadata
import importlib.resources
import os
import pathlib
import re
import subprocess
from typing import NamedTuple

from mosaic_opt.results.errors import ToolchainError
from mosaic_passes.core.releases import numbers_of

# By extra: the plugin's distribution, and the one that holds ptxas.
_EXTRAS = {
    "cuda13": ("jax-cuda13-plugin", "nvidia-cuda-nvcc"),
    "cuda12": ("jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"),
}


class Toolchain(NamedTuple):
    ptxas: pathlib.Path
    # The PJRT plugin, and the library that a kernel's host code is linked with.
    plugin: pathlib.Path
    runtime: pathlib.Path
    # That of ptxas, as 13010 for 13.1.
    cuda_version: int


def is_part_of_jax(filename: str) -> bool:
    return filename.startswith(f"{importlib.resources.files('jax')}{os.sep}")


def find_ptxas() -> pathlib.Path:
    return find_toolchain().ptxas


def find_toolchain() -> Toolchain:
    """The first that is whole and suits jaxlib."""
    mismatch = None
    for extra, (plugin, compiler) in _EXTRAS.items():
        pjrt = plugin.replace("plugin", "pjrt")
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, StopIteration):
            if found := _mismatch(plugin, extra) or _mismatch(pjrt, extra):
                mismatch = mismatch or found
                continue
            major, minor = map(int, importlib.metadata.version(compiler).split(".")[:2])
            return Toolchain(
                _file_of(compiler, "ptxas"),
                _file_of(pjrt, "xla_cuda_plugin.so"),
                _file_of(plugin, "libmosaic_gpu_runtime.so"),
                1000 * major + 10 * minor,
            )
    raise mismatch or ToolchainError(
        "making PTX needs JAX's CUDA plugin and NVIDIA's ptxas, though no GPU; in a checkout of "
        'mosaic-opt, run: pip install ".[cuda13]" (or ".[cuda12]")'
    )


def _mismatch(distribution: str, extra: str) -> ToolchainError | None:
    """The plugin reads what jaxlib has serialized, and shares its binary interfaces."""
    found, wanted = map(importlib.metadata.version, (distribution, "jaxlib"))
    if numbers_of(found) == numbers_of(wanted):
        return None
    return ToolchainError(
        f"{distribution} {found} does not match jaxlib {wanted}; "
        f'run: pip install "jax[{extra}-local]=={wanted}"'
    )


def _file_of(distribution: str, name: str) -> pathlib.Path:
    files = importlib.metadata.distribution(distribution).files or []
    return next(pathlib.Path(str(file.locate())).resolve() for file in files if file.name == name)


@functools.cache
def ptx_isa_version() -> int | None:
    """The newest that the wheel's ptxas takes, as 95 for 9.5. None if there is no telling."""
    try:
        command = [str(find_ptxas()), "--input-as-string", ".version 99.99"]
        refusal = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    except (ToolchainError, OSError):
        return None
    version = re.search(r"current version is '(\d+)\.(\d)'", refusal)
    return int(version[1] + version[2]) if version else None
