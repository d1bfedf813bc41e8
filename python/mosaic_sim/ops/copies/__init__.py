"""Asynchronous copies, atomics and cluster launch control."""

from mosaic_sim.ops.copies import (
    async_stores,
    atomics,
    bulk,
    groups,
    hints,
    launch_control,
    per_thread,
    tensor,
)

__all__ = [
    "async_stores",
    "atomics",
    "bulk",
    "groups",
    "hints",
    "launch_control",
    "per_thread",
    "tensor",
]
