"""Finds JAX's CUDA plugin and the ptxas wheel that goes with it."""

import contextlib
import functools
import importlib.metadata
import pathlib
import re
import subprocess
from typing import NamedTuple

from mosaic_opt.errors import ToolchainError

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


def find_ptxas() -> pathlib.Path:
    return find_toolchain().ptxas


def find_toolchain() -> Toolchain:
    for plugin, compiler in _EXTRAS.values():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, StopIteration):
            return Toolchain(
                _file_of(compiler, "ptxas"),
                _file_of(plugin.replace("plugin", "pjrt"), "xla_cuda_plugin.so"),
                _file_of(plugin, "libmosaic_gpu_runtime.so"),
            )
    raise ToolchainError(
        "making PTX needs JAX's CUDA plugin and NVIDIA's ptxas, though no GPU; in a checkout of "
        'mosaic-opt, run: pip install ".[cuda13]" (or ".[cuda12]")'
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


def cuda_version() -> int:
    """That of the wheel's ptxas, as 13010 for 13.1."""
    compiler = next(c for _, c in _EXTRAS.values() if any(importlib.metadata.distributions(name=c)))
    major, minor = map(int, importlib.metadata.version(compiler).split(".")[:2])
    return 1000 * major + 10 * minor
