"""From an address in a state space to the memory that it names.

A space is "generic", "global", "shared", "shared::cluster", "local", "param" or "const".
"""

from collections.abc import Iterator

import numpy as np

from mosaic_sim.machine.memory import (
    RANK_SHIFT,
    REGION_BITS,
    SHARED_OFFSET_MASK,
    SHARED_START,
    WINDOWS,
    Memory,
    region_of,
)
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ptx.errors import InvalidAccess
from mosaic_sim.ptx.syntax import Variable
from mosaic_sim.ptx.types import Array

_SPACE_OF_REGION = {
    base >> REGION_BITS: space for space, base in WINDOWS.items() if base and space != "shared"
}
Part = tuple[Memory, Array | slice, Array]


def address_of(variable: Variable, block: Block) -> int:
    """In the variable's own space. As on the GPU, a shared address names its block's rank."""
    if variable.space == "shared":
        return (block.rank << RANK_SHIFT) + SHARED_START + variable.offset
    return variable.offset + (WINDOWS["variables"] if variable.space == "global" else 0)


def locate_shared(t: Threads, address: int, space: str = "shared::cluster") -> tuple[Block, int]:
    """The block whose shared memory holds `address`, and the offset there."""
    if space == "generic":
        if region_of(address) != region_of(WINDOWS["shared"]):
            raise InvalidAccess(f"the address {address % 2**64:#x} is not in shared memory")
        address -= WINDOWS["shared"]
    rank, blocks = address >> RANK_SHIFT, t.block.cluster.blocks
    if not 0 <= rank < len(blocks):
        raise InvalidAccess(
            f"the shared address {address % 2**64:#x} is in no block of the cluster"
        )
    if space == "shared" and rank != t.block.rank:
        raise InvalidAccess(f"a shared::cta address points into {blocks[rank].name}")
    return blocks[rank], address & SHARED_OFFSET_MASK


def locate(t: Threads, space: str, address: int) -> tuple[Memory, int]:
    """The memory that holds `address`, and the offset there. The offset is not checked yet."""
    device = t.block.device
    if space in ("generic", "global"):
        window = _SPACE_OF_REGION.get(region_of(address))
        if window is None or (space == "global" and window != "variables"):
            return device.memory.locate(address)
        space, address = window, address - WINDOWS[window]
    if space.startswith("shared"):
        block, offset = locate_shared(t, address, space)
        return block.shared, offset
    if space == "local":
        return t.warpgroup.local, address
    memories = {"param": device.parameters, "const": device.constants}
    return memories.get(space, device.variables), address


def split(t: Threads, space: str, addresses: Array) -> list[Part]:
    """For each memory that `addresses` reach: it, which of them do, and their offsets there.

    `addresses` are int64. For local memory, there is one for each executing thread.
    """
    parts = addresses >> RANK_SHIFT
    selections: list[Array | slice] = [slice(None)]
    if (parts != parts[0]).any():
        selections = [np.flatnonzero(parts == part) for part in np.unique(parts)]
    found = []
    for selection in selections:
        chosen = addresses[selection]
        first = int(chosen[0])
        memory, offset = locate(t, space, first)
        offsets = chosen + (offset - first)
        if (stride := t.warpgroup.local_stride) and memory is t.warpgroup.local:
            if offsets.min() < 0 or offsets.max() >= stride:
                raise InvalidAccess(
                    f"an access is outside a thread's {stride} bytes of local memory"
                )
            offsets += t.mask.lanes[selection] * stride
        found.append((memory, selection, offsets))
    return found


def in_turn(t: Threads, parts: list[Part]) -> Iterator[Part]:
    """Keeps `Device.selection` at the threads of each part."""
    device = t.block.device
    for part in parts:
        device.selection = None if isinstance(part[1], slice) else part[1]
        yield part
    device.selection = None


def load(t: Threads, space: str, addresses: Array, size: int) -> Array:
    """The `size` bytes at each of the 1-D `addresses`, as rows of uint8."""
    data = np.empty((len(addresses), size), np.uint8)
    for memory, selection, offsets in in_turn(t, split(t, space, addresses)):
        data[selection] = memory.gather(offsets, size)
    return data


def store(t: Threads, space: str, addresses: Array, data: Array) -> None:
    """The reverse of `load`."""
    for memory, selection, offsets in in_turn(t, split(t, space, addresses)):
        memory.scatter(offsets, data[selection])
