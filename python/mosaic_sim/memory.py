"""Byte-addressed memory, and the layout of the address space."""

import numpy as np

from mosaic_sim.errors import InvalidAccess
from mosaic_sim.types import POISON, Array

# A generic address is a region's number and then an offset of this many bits.
REGION_BITS = 40
# The generic address at which each state space begins. A global address is its generic one.
WINDOWS = {
    space: number << REGION_BITS
    for number, space in enumerate(("shared", "local", "param", "const", "variables"), 1)
}
WINDOWS |= {"shared::cluster": WINDOWS["shared"], "global": 0, "generic": 0}
FIRST_BUFFER_REGION = 16
# A shared address is the block's rank in its cluster and then an offset of this many bits.
RANK_SHIFT = 24
SHARED_OFFSET_MASK = (1 << RANK_SHIFT) - 1
# As on the GPU, the first kibibyte of shared memory is not the kernel's.
SHARED_START = 1024
_WIDEST_ACCESS = 128


class Memory:
    """`size` bytes at the offsets from `start` on. Every access is checked."""

    def __init__(self, name: str, size: int, start: int = 0) -> None:
        self.name = name
        self.start, self.end = start, start + size
        # Rounded up, so that it divides into rows of any access width.
        self._bytes = np.full(-(-self.end // _WIDEST_ACCESS) * _WIDEST_ACCESS, POISON, np.uint8)

    def gather(self, offsets: Array, size: int) -> Array:
        """The `size` bytes at each of `offsets`, as uint8 along a new last axis.

        `size` is a power of two, and each offset must be a multiple of it.
        """
        return self._bytes.reshape(-1, size).take(self._rows(offsets, size, "read"), axis=0)

    def scatter(self, offsets: Array, data: Array) -> None:
        """The reverse of `gather`. Of two writes to one place, the later stays."""
        size = data.shape[-1]
        self._bytes.reshape(-1, size)[self._rows(offsets, size, "write")] = data

    def read(self, offset: int, size: int) -> Array:
        self.check(offset, size, "read")
        return self._bytes[offset : offset + size].copy()

    def write(self, offset: int, data: Array) -> None:
        """`data` is a 1-D array of uint8."""
        self.check(offset, len(data), "write")
        self._bytes[offset : offset + len(data)] = data

    def check(self, offset: int, size: int, access: str, alignment: int = 1) -> None:
        if offset < self.start or offset + size > self.end:
            problem = f"is outside {self.name}, which has {self.end - self.start} bytes"
        elif offset % alignment:
            problem = f"of {self.name} is not aligned to {alignment} bytes"
        else:
            return
        raise InvalidAccess(f"a {size}-byte {access} at offset {offset - self.start} {problem}")

    def _rows(self, offsets: Array, size: int, access: str) -> Array:
        if offsets.size and (
            offsets.min() < self.start
            or offsets.max() + size > self.end
            or np.bitwise_or.reduce(offsets, axis=None) & size - 1
        ):
            for offset in offsets.ravel().tolist():
                self.check(offset, size, access, alignment=size)
        return offsets >> size.bit_length() - 1


class GlobalMemory:
    """The buffers that kernels can reach. They lie far apart, so no overrun hits a neighbour."""

    def __init__(self) -> None:
        self._regions: dict[int, Memory] = {}

    def allocate(self, name: str, size: int, data: Array | None = None) -> int:
        """The address of a new buffer, which holds the bytes `data` or else poison."""
        region = FIRST_BUFFER_REGION + len(self._regions)
        memory = self._regions[region] = Memory(name, size)
        if data is not None:
            memory.write(0, data)
        return region << REGION_BITS

    def contents(self, address: int) -> Array:
        """The bytes from `address` to the end of its buffer."""
        memory, offset = self.locate(address)
        return memory.read(offset, memory.end - offset)

    def locate(self, address: int) -> tuple[Memory, int]:
        region = region_of(address)
        if region not in self._regions:
            raise InvalidAccess(f"the address {address % 2**64:#x} is in no buffer")
        return self._regions[region], address - (region << REGION_BITS)


def region_of(address: int) -> int:
    """The nearest region, so that an address just below a buffer is reported against it."""
    return address + (1 << REGION_BITS - 1) >> REGION_BITS
