"""Lets kernels that are written for the newest Pallas run on the older releases."""

import inspect

from jax.experimental.pallas import mosaic_gpu as plgpu

HAS_MMA = hasattr(plgpu, "mma")


def _store(ref, value, optimized=True):
    """JAX itself falls back on an unoptimized store, under Warpgroup semantics."""
    ref[...] = value


def add_newer_spellings():
    if not hasattr(plgpu, "store"):
        plgpu.store = _store
    index = inspect.signature(plgpu.load).parameters.get("idx")
    if index and index.default is inspect.Parameter.empty:
        plgpu.load.__defaults__ = (None,)
