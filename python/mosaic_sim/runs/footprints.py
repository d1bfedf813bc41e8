"""What clusters that run on their own have done to global memory."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.opcodes import is_atomic
from mosaic_sim.machine.memory import REGION_BITS, Accessed, GlobalMemory
from mosaic_sim.machine.state import Device
from mosaic_sim.ptx.types import Array


class Entangled(Exception):
    """The clusters of the grid may affect one another, so they have to run together."""


class Use(NamedTuple):
    """Rows of `size` bytes in the buffer with an index."""

    buffer: int
    size: int
    is_write: bool
    rows: Array
    # The last instruction among those that it stands for.
    pc: int
    # What a write has left there in the end.
    data: Array | None = None


class Footprint:
    """A listener. It leaves out the reads of buffers that nothing is to write."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._uses: list[Use] = []

    def take(self) -> list[Use]:
        """Each access since the last call."""
        uses, self._uses = self._uses, []
        return uses

    def listen(self, device: Device) -> None:
        self._device = device
        device.variables.events.listen(Accessed, _refuse_writes)
        for index, buffer in enumerate(device.memory.buffers):
            handler = functools.partial(self._accessed, index)
            buffer.events.listen(Accessed, _refuse_writes if buffer.is_read_only else handler)

    def _accessed(self, buffer: int, access: Accessed) -> None:
        pc, size = self._device.actor.pc, access.data.shape[-1]
        if is_atomic(self._device.instruction.opcode):
            raise Entangled
        if access.is_write or pc not in self._flow.dead_loads:
            self._uses.append(Use(buffer, size, access.is_write, access.rows.ravel(), pc))


def _refuse_writes(access: Accessed) -> None:
    if access.is_write:
        raise Entangled


def aliasing(uses: Sequence[Use]) -> Hashable | None:
    """Equal for two runs of one kind, if their accesses overlap in the same way.

    None if a place is written twice, since a check may then compare the values.
    """
    reads = frozenset((use.pc, use.buffer) for use in uses if not use.is_write)
    if not _overlap(uses):
        return reads
    if _overlap([use for use in uses if use.is_write]):
        return None
    _, ranks = np.unique(_bounds(uses), return_inverse=True)
    return hash((ranks.tobytes(), *((use.pc, use.buffer, len(use.rows)) for use in uses)))


def _overlap(uses: Sequence[Use]) -> bool:
    if not uses:
        return False
    starts, ends = np.sort(_bounds(uses))
    return bool((starts[1:] < ends[:-1]).any())


def _bounds(uses: Sequence[Use]) -> Array:
    """The address at which each row starts, and that at which it ends."""
    counts, traits = [len(use.rows) for use in uses], [(use.buffer, use.size) for use in uses]
    buffers, sizes = np.repeat(traits, counts, axis=0).T
    starts = np.concatenate([use.rows for use in uses]) * sizes + (buffers << REGION_BITS)
    return np.stack([starts, starts + sizes])


def summary(uses: Sequence[Use], memory: GlobalMemory) -> list[Use]:
    """Fewer of them, with what has been written. They are in the order of their last access."""
    groups: dict[tuple[int, int, bool], list[Use]] = {}
    for use in uses:
        groups[use[:3]] = group = groups.pop(use[:3], [])
        group.append(use)
    merged = []
    for (buffer, size, is_write), group in groups.items():
        rows = np.concatenate([use.rows for use in group])
        data = memory.buffers[buffer].peek(rows, size) if is_write else None
        merged.append(Use(buffer, size, is_write, rows, group[-1].pc, data))
    return merged
