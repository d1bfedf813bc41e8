"""The instructions, by family. Importing a family registers it."""

from mosaic_sim.ops import control, copies, mma, scalar, sync, tcgen05

__all__ = ["control", "copies", "mma", "scalar", "sync", "tcgen05"]
