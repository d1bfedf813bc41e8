"""Barriers and fences."""

from mosaic_sim.ops.sync import barriers, mbarriers

__all__ = ["barriers", "mbarriers"]
