"""Bank conflicts in shared memory, by NVIDIA's documented model.

There are 32 banks of 4 bytes, and in one pass each serves one word, to any number of threads. A
warp asks for 128 bytes at a time: all its threads together for accesses of up to 4 bytes, each half
for 8 bytes, and each quarter for 16. Every further pass that such a request takes is one conflict.
"""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.masks import Mask
from mosaic_sim.machine.memory import Accessed
from mosaic_sim.machine.state import Device
from mosaic_sim.ops.operands import items_of
from mosaic_sim.ptx.syntax import Instruction
from mosaic_sim.ptx.types import DTYPES, Array

ConflictCounter = Callable[[Accessed, Device], int]
_BANKS, _WORD = 32, 4


def conflict_counter(instruction: Instruction) -> ConflictCounter | None:
    """None for what has no conflicts, such as TMA and the tensor cores' own reads."""
    match instruction.opcode.split("."):
        case ["ldmatrix" | "stmatrix", *_]:
            return _by_matrix
        case ["atom" | "red", *_]:
            return lambda access, device: _by_thread(access, device) if access.is_write else 0
        case ["cp", "async", "ca" | "cg", *_] | ["st", "async", *_]:
            return _by_thread
        case ["ld" | "st" as name, *modifiers] if types := DTYPES.keys() & modifiers:
            registers = items_of(instruction.operands[name == "st"])
            return _Vectors(DTYPES[types.pop()].itemsize * len(registers)).count
    return None


class _Vectors:
    """The machine does a vector with unused bytes in pieces, of which the first stands for all."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._first_piece: int | None = None

    def count(self, access: Accessed, device: Device) -> int:
        piece = access.low % self._size
        if self._first_piece is None:
            self._first_piece = piece
        return _by_thread(access, device, self._size) if piece == self._first_piece else 0


def _by_thread(access: Accessed, device: Device, size: int = 0) -> int:
    width = access.data.shape[-1]
    unit = max(size, width, _WORD)
    units, mask = access.rows.ravel().astype(np.int64) * width // unit, device.actor.mask
    if device.selection is not None:
        return _conflicts(mask.lanes[device.selection], units, unit)
    return _remembered(mask, units.tobytes(), unit)


def _by_matrix(access: Accessed, device: Device) -> int:
    """The eight rows of a matrix are one request, like a quarter of a warp."""
    return _remembered(None, access.rows.astype(np.int64).tobytes(), access.data.shape[-1])


@functools.lru_cache(maxsize=8192)
def _remembered(mask: Mask | None, units: bytes, unit: int) -> int:
    places = np.frombuffer(units, np.int64)
    return _conflicts(mask.lanes if mask else np.arange(len(places)), places, unit)


def _conflicts(threads: Array, places: Array, unit: int) -> int:
    """Each of `threads` accesses the `unit` bytes at its place, which counts in such units."""
    width = _BANKS * _WORD // unit
    requests, places = np.unique([threads // width, places], axis=1)
    demands = np.zeros((requests[-1] + 1, width), np.int64)
    np.add.at(demands, (requests, places % width), 1)
    return int(np.maximum(demands.max(axis=1) - 1, 0).sum())
