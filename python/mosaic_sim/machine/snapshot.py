"""What global memory holds at one moment, for any number of runs and processes to start from."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.memory import Elements, GlobalMemory, Memory


class _Buffer(NamedTuple):
    offset: int
    capacity: int
    name: str
    size: int
    elements: Elements | None
    is_initialized: bool
    is_read_only: bool


class Snapshot(NamedTuple):
    """It lies in a file without a name, which is gone once no process has it open."""

    # A child process inherits it under the same number.
    descriptor: int
    buffers: list[_Buffer]

    def open(self) -> "Draft":
        return Draft(self)


@contextmanager
def snapshot_of(memory: GlobalMemory) -> Iterator[Snapshot]:
    with open(os.memfd_create("mosaic-sim"), "wb") as file:
        buffers = []
        for each in memory.buffers:
            traits = each.elements, each.is_initialized, each.is_read_only
            buffers.append(_Buffer(file.tell(), each.capacity, each.name, each.end, *traits))
            file.write(each.bytes.data)
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        yield Snapshot(file.fileno(), buffers)


class Draft(GlobalMemory):
    """Starts as a snapshot. Its writes are its own, and only they take room."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._pages = mmap.mmap(snapshot.descriptor, 0, access=mmap.ACCESS_COPY)
        self._written = [b for b in snapshot.buffers if b.capacity and not b.is_read_only]
        for each in snapshot.buffers:
            contents = np.frombuffer(self._pages, np.uint8, each.capacity, each.offset)
            memory = Memory(each.name, each.size, contents=contents)
            memory.elements, memory.is_initialized = each.elements, each.is_initialized
            memory.is_read_only = each.is_read_only
            self._add(memory)

    def undo(self) -> None:
        """Drops all that has been written to the buffers that are not read-only."""
        for offset, capacity, *_ in self._written:
            start = offset - offset % mmap.PAGESIZE
            self._pages.madvise(mmap.MADV_DONTNEED, start, offset + capacity - start)

    def close(self) -> None:
        """The garbage collector might not come for a long time."""
        for buffer in self.buffers:
            del buffer.bytes
        del self._pages
