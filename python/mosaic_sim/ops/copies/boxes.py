"""Which bytes of global and shared memory a tensor copy moves.

In every mode, a copy is a list of rows along the contiguous dimension. Its data is a matrix of
bytes with one row for each.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.memory import GlobalMemory, Memory, Rows
from mosaic_sim.machine.tensor_map import IM2COL_BITS, TensorMap
from mosaic_sim.ops.copies.reductions import Put
from mosaic_sim.ptx.elements import CHUNK
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

SHARED_ALIGNMENT = 128
# A swizzle XORs the number of this line of shared memory into the chunk's position in it.
_LINE = 128


class Lines(NamedTuple):
    # In bytes, from the start of the tensor to each row's element 0.
    offsets: Array
    # Which rows are within the tensor.
    inside: Array


def listed_rows(tensor: TensorMap, indices: Sequence[int]) -> Lines:
    """Here and below, the coordinates leave out the contiguous dimension."""
    if tensor.box[1] != 1:
        raise UndefinedBehavior(f"gather4 and scatter4 need a box of 1 row, not {tensor.box[1]}")
    return _rows_at(tensor, np.array(indices)[:, None])


def im2col_rows(tensor: TensorMap, start: Sequence[int], offsets: Sequence[int]) -> Lines:
    """Each row is a pixel. The filter's base advances like an odometer, the images last."""
    if max(offsets) >= (limit := 1 << IM2COL_BITS[len(offsets)]):
        raise UndefinedBehavior(f"im2col offsets must be below {limit}, but are {tuple(offsets)}")
    moves, positions = np.arange(tensor.box[1]), []
    spatial = zip(start[:-1], offsets, tensor.sizes[1:-1], tensor.traversals, strict=True)
    for first, offset, size, (lower, upper, step) in spatial:
        end = size + upper
        if not lower <= first < end:
            raise UndefinedBehavior(
                f"the filter's base must be in the bounding box, from {lower} to {end - 1}, "
                f"but is at {first}"
            )
        wraps, place = np.divmod(moves - len(range(first, end, step)), len(range(lower, end, step)))
        positions.append(offset + np.where(wraps < 0, first + moves * step, lower + place * step))
        moves = np.maximum(wraps + 1, 0)
    return _rows_at(tensor, np.stack([*positions, start[-1] + moves], axis=1))


@functools.lru_cache(maxsize=256)
def _tile_pattern(box: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Array, Rows]:
    """The coordinates of each row of a box at the origin, and all its chunks."""
    positions = np.array([index[::-1] for index in np.ndindex(box[:0:-1])], np.int64)
    starts = positions @ np.array(strides[1:], np.int64)
    return positions, Rows.at(starts[:, None] + np.arange(0, box[0] * strides[0], CHUNK), CHUNK)


def _rows_at(tensor: TensorMap, positions: Array) -> Lines:
    inside = ((positions >= 0) & (positions < tensor.sizes[1:])).all(axis=1)
    return Lines(positions @ np.array(tensor.strides)[1:], inside)


class GlobalBox(NamedTuple):
    """Reads as zero outside the tensor, and drops what is written there."""

    memory: Memory
    shape: tuple[int, int]
    # Which of its rows are within the tensor. None if all of the box is.
    inside: Array | None
    # Some of its columns, and where those are.
    parts: list[tuple[slice, Rows]]

    @property
    def is_empty(self) -> bool:
        return not self.parts

    def read(self) -> Array:
        if self.inside is None:
            return self.memory.read_rows(self.parts[0][1]).reshape(self.shape)
        data = np.zeros(self.shape, np.uint8)
        for columns, rows in self.parts:
            data[self.inside, columns] = self.memory.read_rows(rows).reshape(len(rows.indices), -1)
        return data

    def write(self, data: Array, put: Put) -> None:
        inside = data if self.inside is None else data[self.inside]
        for columns, (indices, unit, *_) in self.parts:
            put(self.memory, indices.ravel() * unit, inside[:, columns].reshape(-1, unit))


def tile_box(memory: GlobalMemory, tensor: TensorMap, start: Sequence[int]) -> GlobalBox:
    positions, chunks = _tile_pattern(tensor.box, tensor.strides)
    buffer, origin = memory.locate(tensor.address)
    for first, count, size, stride in zip(
        start, tensor.box, tensor.sizes, tensor.strides, strict=True
    ):
        origin += first * stride
        if not 0 <= first <= size - count or origin % CHUNK:
            return box_of_rows(
                memory, tensor, start[0], _rows_at(tensor, positions + np.array(start)[1:])
            )
    shape = len(positions), tensor.row_bytes
    return GlobalBox(buffer, shape, None, [(slice(None), chunks.moved(origin))])


def box_of_rows(memory: GlobalMemory, tensor: TensorMap, column: int, rows: Lines) -> GlobalBox:
    element_bytes = tensor.strides[0]
    first = column * element_bytes
    if first % CHUNK:
        raise UndefinedBehavior(
            f"a TMA copy must start at a multiple of {CHUNK} bytes along the contiguous "
            f"dimension, but starts at element {column}, which is byte {first}"
        )
    buffer, base = memory.locate(tensor.address)
    starts = rows.offsets[rows.inside, None] + (base + first)
    begin = max(-first, 0)
    end = max(min(tensor.sizes[0] * element_bytes - first, tensor.row_bytes), begin)
    # The tensor's rows may end within a chunk. That part moves element by element.
    ragged = end - end % CHUNK
    parts = [
        (slice(low, high), Rows.at(starts + np.arange(low, high, unit), unit))
        for low, high, unit in ((begin, ragged, CHUNK), (ragged, end, element_bytes))
        if low < high and len(starts)
    ]
    return GlobalBox(buffer, (len(rows.offsets), tensor.row_bytes), rows.inside, parts)


class SharedBox:
    """The same place in any block's shared memory."""

    def __init__(self, offset: int, shape: tuple[int, int], swizzle: int) -> None:
        if offset % SHARED_ALIGNMENT:
            raise UndefinedBehavior(
                f"a TMA copy needs a shared address aligned to {SHARED_ALIGNMENT} bytes, "
                f"but has one {offset % SHARED_ALIGNMENT} bytes past that"
            )
        self._shape, self._chunks = shape, _shared_chunks(offset, *shape, swizzle)

    def read(self, shared: Memory) -> Array:
        return shared.read_rows(self._chunks).reshape(self._shape)

    def write(self, shared: Memory, data: Array) -> None:
        shared.write_rows(self._chunks, data.reshape(-1, CHUNK))


@functools.lru_cache(maxsize=1024)
def _shared_chunks(offset: int, rows: int, row_bytes: int, swizzle: int) -> Rows:
    # The ISA does not say how a row narrower than the swizzle lies; we give it the whole width.
    starts = offset + np.arange(rows) * max(row_bytes, swizzle)
    plain = (starts[:, None] + np.arange(0, row_bytes, CHUNK)).ravel()
    return Rows.at(plain ^ plain // _LINE * CHUNK % swizzle, CHUNK)
