"""Asynchronous copies, atomics and cluster launch control."""

from mosaic_sim.ops.copies import bulk, groups, hints, tensor

__all__ = ["bulk", "groups", "hints", "tensor"]
