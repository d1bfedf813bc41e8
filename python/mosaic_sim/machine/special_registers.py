"""`%tid.x` and its kind."""

import itertools
import math
from collections.abc import Callable, Sequence

from mosaic_sim.machine.masks import LANE, THREAD, WARP, WARPGROUP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ptx.errors import Unsupported
from mosaic_sim.ptx.types import Array

_Value = Array | int


def _thread(t: Threads) -> Array:
    return THREAD + WARPGROUP * t.warpgroup.index


def _thread_index(t: Threads) -> Sequence[_Value]:
    (width, height, _), thread = t.block.device.launch.block, _thread(t)
    return thread % width, thread // width % height, thread // (width * height)


def _in_clusters(t: Threads, blocks: Sequence[int]) -> list[int]:
    return [n // size for n, size in zip(blocks, t.block.device.launch.cluster, strict=True)]


def _sm(t: Threads) -> int:
    launch, (x, y, z) = t.block.device.launch, t.block.index
    return (x + launch.grid[0] * (y + launch.grid[1] * z)) % launch.sm_count


def _time(t: Threads) -> int:
    """Time is not modelled, but it passes between any two readings, as profilers expect."""
    return t.block.device.steps + next(t.block.unit(itertools.count))


CLOCKS: dict[str, Callable[[Threads], _Value]] = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _time),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda t: _time(t) >> 32),
}
_VECTORS: dict[str, Callable[[Threads], Sequence[_Value]]] = {
    "%tid": _thread_index,
    "%ntid": lambda t: t.block.device.launch.block,
    "%ctaid": lambda t: t.block.index,
    "%nctaid": lambda t: t.block.device.launch.grid,
    "%cluster_ctaid": lambda t: t.block.position,
    "%cluster_nctaid": lambda t: t.block.device.launch.cluster,
    "%clusterid": lambda t: _in_clusters(t, t.block.index),
    "%nclusterid": lambda t: _in_clusters(t, t.block.device.launch.grid),
}
_SCALARS: dict[str, Callable[[Threads], _Value]] = {
    "%laneid": lambda t: LANE,
    "%warpid": lambda t: _thread(t) // WARP,
    "%lanemask_eq": lambda t: 1 << LANE,
    "%lanemask_lt": lambda t: (1 << LANE) - 1,
    "%lanemask_le": lambda t: (2 << LANE) - 1,
    "%lanemask_ge": lambda t: 2**WARP - (1 << LANE),
    "%lanemask_gt": lambda t: 2**WARP - (2 << LANE),
    "%cluster_ctarank": lambda t: t.block.rank,
    "%cluster_nctarank": lambda t: math.prod(t.block.device.launch.cluster),
    "%dynamic_smem_size": lambda t: t.block.device.launch.smem_bytes,
    "%nwarpid": lambda t: -(-t.block.thread_count // WARP),
    "%is_explicit_cluster": lambda t: math.prod(t.block.device.launch.cluster) > 1,
    "%total_smem_size": lambda t: t.block.shared.end - t.block.shared.start,
    "%aggr_smem_size": lambda t: t.block.shared.end,
    "%smid": _sm,
    "%nsmid": lambda t: t.block.device.launch.sm_count,
    **CLOCKS,
}


def reader(name: str) -> Callable[[Threads], _Value]:
    if name in _SCALARS:
        return _SCALARS[name]
    vector, _, axis = name.partition(".")
    if vector not in _VECTORS or axis not in ("x", "y", "z"):
        raise Unsupported(f"{name} is neither declared nor a special register that is modelled")
    return lambda t: _VECTORS[vector](t)["xyz".index(axis)]
