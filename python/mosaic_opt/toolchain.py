"""Finds JAX's CUDA plugin and the ptxas wheel that goes with it."""

import importlib.metadata
import pathlib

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
