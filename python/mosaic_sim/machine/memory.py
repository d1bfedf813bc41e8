"""Byte-addressed memory, and the layout of the address space."""

import copy
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from mosaic_sim.machine.events import Events
from mosaic_sim.ptx.errors import InvalidAccess
from mosaic_sim.ptx.types import POISON, Array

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


class Accessed(NamedTuple):
    """Comes after a read and before a write. A handler may change what is read."""

    # They count in the width of the access, which is the last axis of `data`.
    rows: Array
    data: Array
    # The range of the access, in bytes.
    low: int
    high: int
    is_write: bool


class Elements(NamedTuple):
    """How a buffer divides into the elements of an array, in row-major order."""

    shape: tuple[int, ...]
    bits: int


class Rows(NamedTuple):
    """Places of `size` bytes each. A copy or an MMA works its own out once, and keeps them."""

    # They count in `size`.
    indices: Array
    size: int
    # Their range, in bytes.
    low: int
    high: int

    @classmethod
    def at(cls, offsets: Array, size: int) -> "Rows":
        """`size` is a power of two, and divides each of `offsets`."""
        flat = offsets.ravel()
        if not flat.size:
            return cls(offsets, size, 0, 0)
        low, high = flat.item(flat.argmin()), flat.item(flat.argmax()) + size
        return cls(offsets >> size.bit_length() - 1, size, low, high)

    def moved(self, distance: int) -> "Rows":
        """`distance` is in bytes, and a multiple of `size`."""
        indices, size, low, high = self
        return Rows(indices + distance // size, size, low + distance, high + distance)


class Memory:
    """`size` bytes at the offsets from `start` on. Every access is checked."""

    def __init__(self, name: str, size: int, start: int = 0, contents: Array | None = None) -> None:
        """It keeps `contents`, of its capacity. If those cannot be written, a write copies them."""
        self.name = name
        self.start, self.end = start, start + size
        # Rounded up, so that it divides into rows of any access width.
        self.capacity = -(-self.end // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.bytes = np.full(self.capacity, POISON, np.uint8) if contents is None else contents
        # Whether all of it holds data when a kernel starts.
        self.is_initialized = False
        # Whether no kernel is expected to write it. One that does runs more slowly.
        self.is_read_only = False
        self.elements: Elements | None = None
        self.events = Events()

    def gather(self, offsets: Array, size: int) -> Array:
        """The `size` bytes at each of `offsets`, as uint8 along a new last axis.

        `size` is a power of two, and each offset must be a multiple of it.
        """
        return self.read_rows(self._aligned(offsets, size, "read"))

    def scatter(self, offsets: Array, data: Array) -> None:
        """The reverse of `gather`. Of two writes to one place, the later stays."""
        self.write_rows(self._aligned(offsets, data.shape[-1], "write"), data)

    def read_rows(self, rows: Rows) -> Array:
        indices, size, low, high = rows
        if low < self.start or high > self.end:
            self._check_each(indices * size, size, "read")
        data = self.peek(indices, size)
        if self.events and low < high:
            self.events.emit(Accessed(indices, data, low, high, False))
        return data

    def write_rows(self, rows: Rows, data: Array) -> None:
        indices, size, low, high = rows
        if low < self.start or high > self.end:
            self._check_each(indices * size, size, "write")
        if self.events and low < high:
            self.events.emit(Accessed(indices, data, low, high, True))
        self.poke(indices, data)

    def peek(self, rows: Array, size: int) -> Array:
        """What the rows of `size` bytes hold. It is no access by the kernel."""
        return self.bytes.reshape(-1, size).take(rows, axis=0)

    def poke(self, rows: Array, data: Array) -> None:
        """The reverse of `peek`."""
        row = opaque(data.shape[-1])  # NumPy moves whole items ten times as fast as rows of bytes.
        self._own_bytes().view(row)[rows] = np.ascontiguousarray(data).view(row)[..., 0]

    def read(self, offset: int, size: int) -> Array:
        self.check(offset, size, "read")
        if self.events and size:
            return self.gather(*_in_rows(offset, size)).reshape(-1)
        return self.bytes[offset : offset + size].copy()

    def write(self, offset: int, data: Array) -> None:
        """`data` is a 1-D array of uint8."""
        self.check(offset, len(data), "write")
        if self.events and len(data):
            offsets, width = _in_rows(offset, len(data))
            self.scatter(offsets, data.reshape(-1, width))
        else:
            self._own_bytes()[offset : offset + len(data)] = data

    def check(self, offset: int, size: int, access: str, alignment: int = 1) -> None:
        if offset < self.start or offset + size > self.end:
            problem = f"is outside {self.name}, which has {self.end - self.start} bytes"
        elif offset % alignment:
            problem = f"of {self.name} is not aligned to {alignment} bytes"
        else:
            return
        raise InvalidAccess(f"a {size}-byte {access} at offset {offset - self.start} {problem}")

    def _own_bytes(self) -> Array:
        if self.is_read_only and not self.bytes.flags.writeable:
            self.bytes = self.bytes.copy()
        return self.bytes

    def _aligned(self, offsets: Array, size: int, access: str) -> Rows:
        if np.bitwise_or.reduce(offsets, axis=None) & size - 1:
            self._check_each(offsets, size, access)
        return Rows.at(offsets, size)

    def _check_each(self, offsets: Array, size: int, access: str) -> None:
        for offset in offsets.ravel().tolist():
            self.check(offset, size, access, alignment=size)


@functools.cache
def opaque(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))


def _in_rows(offset: int, size: int) -> tuple[Array, int]:
    width = math.gcd(offset, size, 16)
    return np.arange(offset, offset + size, width), width


class GlobalMemory:
    """The buffers that kernels can reach. They lie far apart, so no overrun hits a neighbour."""

    def __init__(self) -> None:
        self._regions: dict[int, Memory] = {}

    def allocate(
        self,
        name: str,
        size: int,
        data: Array | None = None,
        elements: Elements | None = None,
        *,
        is_read_only: bool = False,
    ) -> int:
        """The address of a new buffer, which holds the bytes `data` or else poison.

        If no kernel is expected to write it, it may keep `data` in place of a copy.
        """
        if is_read_only and data is not None and len(data) == size and size % _WIDEST_ACCESS == 0:
            memory = Memory(name, size, contents=np.ascontiguousarray(data).view())
            memory.bytes.flags.writeable = False
        else:
            memory = Memory(name, size)
            if data is not None:
                memory.write(0, data)
        memory.elements, memory.is_read_only = elements, is_read_only
        memory.is_initialized = data is not None
        return self._add(memory)

    def _add(self, memory: Memory) -> int:
        region = FIRST_BUFFER_REGION + len(self._regions)
        self._regions[region] = memory
        return region << REGION_BITS

    @property
    def buffers(self) -> list[Memory]:
        return list(self._regions.values())

    def copy(self) -> "GlobalMemory":
        return copy.deepcopy(self)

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
