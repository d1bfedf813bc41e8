"""Finds JAX's CUDA plugin and the ptxas wheel that goes with it."""

import functools
import importlib.metadata
import pathlib
import re
import subprocess

from mosaic_opt.errors import ToolchainError

# By extra: the plugin's distribution, and the one that holds ptxas.
_EXTRAS = {
    "cuda13": ("jax-cuda13-plugin", "nvidia-cuda-nvcc"),
    "cuda12": ("jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"),
}


def find_ptxas() -> pathlib.Path:
    for plugin, compiler in _EXTRAS.values():
        try:
            importlib.metadata.distribution(plugin)
            files = importlib.metadata.distribution(compiler).files or []
        except importlib.metadata.PackageNotFoundError:
            continue
        for file in files:
            if file.name == "ptxas":
                return pathlib.Path(str(file.locate())).resolve()
    raise ToolchainError(
        "making PTX needs JAX's CUDA plugin and NVIDIA's ptxas, though no GPU; in a checkout of "
        'mosaic-opt, run: pip install ".[cuda13]" (or ".[cuda12]")'
    )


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
