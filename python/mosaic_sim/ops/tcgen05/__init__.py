"""The fifth generation of tensor cores, and their memory."""

from mosaic_sim.ops.tcgen05 import allocation, copies, loads_and_stores, mma, synchronization

__all__ = ["allocation", "copies", "loads_and_stores", "mma", "synchronization"]
