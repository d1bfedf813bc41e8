"""A launch: whether the driver accepts it, and how much of its grid the GPU holds at once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from mosaic_sim.machine.masks import WARP, WARPGROUP, WARPS
from mosaic_sim.machine.tensor_memory import COLUMNS, SHARED_COLUMNS
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Module

Index = tuple[int, int, int]
REGISTER_STEP = 8
# An SM deals its warps out to four partitions. Each has this many registers for each lane.
_LANE_REGISTERS = 512
_SHARED_STEP, _RESERVED_SHARED_BYTES = 128, 1024
_BLOCK_THREADS, _BLOCK_SIZES, _GRID_SIZES = 1024, (1024, 1024, 64), (2**31 - 1, 65_535, 65_535)


@dataclasses.dataclass(frozen=True)
class Launch:
    """What the host passes to the driver. `grid` counts blocks, not clusters."""

    parameters: Sequence[bytes]
    grid: Index = (1, 1, 1)
    block: Index = (WARPGROUP, 1, 1)
    cluster: Index = (1, 1, 1)
    smem_bytes: int = 0
    # This and the next two limit how many blocks can wait for each other.
    sm_count: int = 132
    # For each thread, as ptxas reports them. Without them, `setmaxnreg` does nothing.
    registers: int = 0
    # What a block allocates.
    tmem_columns: int = 0
    # Whether ptxas has left every `setmaxnreg` out.
    ignores_setmaxnreg: bool = False

    @property
    def allotted_registers(self) -> int:
        return _round_up(self.registers, REGISTER_STEP)


class _Sm(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    cluster_blocks: int
    tmem_columns: int = SHARED_COLUMNS


_DATA_CENTER_SM = _Sm(32, 2048, 228 * 1024, 16)
_OTHER_SMS = {
    "sm_80": _Sm(32, 2048, 164 * 1024, 1),
    "sm_86": _Sm(16, 1536, 100 * 1024, 1),
    "sm_89": _Sm(24, 1536, 100 * 1024, 1),
    "sm_107": _Sm(16, 1024, 228 * 1024, 16, COLUMNS),
    "sm_110": _Sm(24, 1536, 228 * 1024, 16),
    **dict.fromkeys(("sm_120", "sm_121"), _Sm(24, 1536, 100 * 1024, 8)),
}


class Residency(NamedTuple):
    """The blocks that one SM holds, and what keeps it from holding more."""

    blocks: int
    # Completes "a block ...".
    reason: str
    remedy: str


def check(module: Module, launch: Launch) -> None:
    wanted = [parameter.size for parameter in module.kernel.parameters]
    if wanted != (given := list(map(len, launch.parameters))):
        raise ValueError(f"the kernel takes parameters of {wanted} bytes, but got {given}")
    if min(*launch.block, *launch.cluster, *launch.grid) < 1:
        raise UndefinedBehavior(f"cannot launch a grid of {launch.grid} blocks of {launch.block}")
    if any(blocks % size for blocks, size in zip(launch.grid, launch.cluster, strict=True)):
        raise UndefinedBehavior(f"clusters of {launch.cluster} do not tile a grid of {launch.grid}")
    limits = [
        (math.prod(launch.block), _BLOCK_THREADS, "threads in a block"),
        *zip(launch.block, _BLOCK_SIZES, (f"threads along {axis}" for axis in "xyz"), strict=True),
        *zip(launch.grid, _GRID_SIZES, (f"blocks along {axis}" for axis in "xyz"), strict=True),
        (math.prod(launch.cluster), _sm_of(module).cluster_blocks, "blocks in a cluster"),
    ]
    for count, most, what in limits:
        if count > most:
            raise _refusal(f"{count:,} {what}", f"use at most {most:,}")
    if not (fit := residency(module, launch)).blocks:
        raise _refusal(f"a block that {fit.reason}", fit.remedy)


def cluster_count(launch: Launch) -> int:
    return math.prod(launch.grid) // math.prod(launch.cluster)


def resident_clusters(module: Module, launch: Launch) -> int:
    blocks = launch.sm_count * residency(module, launch).blocks
    return max(blocks // math.prod(launch.cluster), 1)


def residency(module: Module, launch: Launch) -> Residency:
    """A block that finds no free TMEM does start, but gets no further than its allocation."""
    sm, threads = _sm_of(module), math.prod(launch.block)
    warps = -(-threads // WARP)
    shared = module.bytes_in("shared") + launch.smem_bytes
    shared = _round_up(shared, _SHARED_STEP) + _RESERVED_SHARED_BYTES

    def share(used: int, total: int, unit: str, wanted: str) -> Residency:
        reason = f"takes {used:,} of an SM's {total:,} {unit}"
        return Residency(total // used, reason, f"give each block {wanted}")

    bounds = [
        share(warps * WARP, sm.threads, "threads", "fewer warpgroups"),
        share(1, sm.blocks, "places for blocks", "more of the work"),
        share(shared, sm.shared_bytes, "bytes of SMEM", "less SMEM"),
    ]
    if launch.tmem_columns:
        total = max(SHARED_COLUMNS, min(launch.tmem_columns, sm.tmem_columns))
        bounds.append(share(launch.tmem_columns, total, "columns of TMEM", "less TMEM"))
    if each := launch.allotted_registers:
        unit, wanted = f"registers, {each} for each thread", "fewer warpgroups or registers"
        bound = share(each * warps * WARP, _LANE_REGISTERS * WARPGROUP, unit, wanted)
        bounds.append(bound._replace(blocks=_LANE_REGISTERS // each * WARPS // warps))
    return min(bounds, key=lambda bound: bound.blocks)


def _sm_of(module: Module) -> _Sm:
    return _OTHER_SMS.get(module.target.rstrip("af"), _DATA_CENTER_SM)


def _refusal(what: str, remedy: str) -> UndefinedBehavior:
    error = UndefinedBehavior(f"the driver refuses to launch {what}")
    error.help = remedy
    return error


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
