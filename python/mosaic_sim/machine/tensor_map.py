"""The descriptor that TMA copies by. Its 128 bytes are opaque, so the encoding is our own."""

import dataclasses
import functools
import itertools
import struct
from typing import NamedTuple

from mosaic_sim.ptx.elements import CHUNK
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import DTYPES

SIZE = 128
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "bf16", "f32", "f64")
ELEMENT_BYTES = {name: DTYPES[name].itemsize for name in _ELEMENTS}
# By the number of spatial dimensions: how many bits hold an im2col corner or offset.
IM2COL_BITS = {1: 16, 2: 8, 3: 5}
_MAGIC = b"TMAP"
_MAX_RANK = 5
_MAX_BOX, _MAX_PIXELS, _MAX_STEP = 256, 1024, 8
_FORMAT = struct.Struct("<4sQBBBB5Q5Q5H9h")


class Traversal(NamedTuple):
    """In im2col mode, the filter's base along one dimension: `range(lower, size + upper, step)`."""

    lower: int
    upper: int
    step: int = 1


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """As in PTX, the contiguous dimension comes first.

    Raises `UndefinedBehavior` for one that the driver would refuse to encode.
    """

    address: int
    element: str
    sizes: tuple[int, ...]
    # In bytes. The first is the element's size.
    strides: tuple[int, ...]
    # In im2col mode: the channels of a pixel, and the pixels of a copy.
    box: tuple[int, ...]
    # In bytes; 16 is none.
    swizzle: int = CHUNK
    # In im2col mode, one for each dimension but the first and the last. A tiled map has none.
    traversals: tuple[Traversal, ...] = ()

    def __post_init__(self) -> None:
        self._check_tensor()
        if self.traversals:
            self._check_im2col()
        else:
            _require(len(self.box) == len(self.sizes), "a box of the tensor's rank", self.box)
            fits = all(1 <= size <= _MAX_BOX for size in self.box)
            _require(fits, f"a box of 1 to {_MAX_BOX} elements along each dimension", self.box)
        self._check_rows()

    @property
    def row_bytes(self) -> int:
        """Of the box, along the contiguous dimension."""
        return self.box[0] * self.strides[0]

    def encode(self) -> bytes:
        element = _ELEMENTS.index(self.element)
        header = _MAGIC, self.address, element, len(self.sizes), len(self.traversals), self.swizzle
        dimensions = [_padded(values, _MAX_RANK) for values in (self.sizes, self.strides, self.box)]
        traversals = _padded(tuple(itertools.chain(*self.traversals)), 9)
        return _FORMAT.pack(*header, *itertools.chain(*dimensions), *traversals).ljust(SIZE, b"\0")

    def _check_tensor(self) -> None:
        _require(self.element in ELEMENT_BYTES, "an element type that TMA has", self.element)
        rank, element_bytes = len(self.sizes), ELEMENT_BYTES[self.element]
        _require(1 <= rank <= _MAX_RANK, f"1 to {_MAX_RANK} dimensions", rank)
        excess = self.address % CHUNK
        _require(
            not excess, f"an address aligned to {CHUNK} bytes", f"one {excess} bytes past that"
        )
        _require(all(1 <= n <= 2**32 for n in self.sizes), "sizes from 1 to 2**32", self.sizes)
        _require(len(self.strides) == rank, f"{rank} strides", self.strides)
        _require(
            self.strides[0] == element_bytes,
            f"an innermost stride of one element, {element_bytes} bytes",
            self.strides[0],
        )
        _require(
            all(0 <= stride < 2**40 and stride % CHUNK == 0 for stride in self.strides[1:]),
            f"outer strides that are multiples of {CHUNK} bytes, from 0 to below 2**40",
            self.strides[1:],
        )

    def _check_rows(self) -> None:
        row, swizzle = self.row_bytes, self.swizzle
        _require(swizzle in (CHUNK, 32, 64, 128), "a swizzle of 16, 32, 64 or 128 bytes", swizzle)
        _require(row % CHUNK == 0, f"box rows that are a multiple of {CHUNK} bytes", row)
        _require(
            swizzle == CHUNK or row <= swizzle, f"box rows within its {swizzle}-byte swizzle", row
        )

    def _check_im2col(self) -> None:
        spatial = self.sizes[1:-1]
        _require(len(spatial) == len(self.traversals), "a traversal of each spatial size", spatial)
        _require(
            len(self.box) == 2 and 1 <= self.box[0] <= _MAX_BOX and 1 <= self.box[1] <= _MAX_PIXELS,
            f"1 to {_MAX_BOX} channels and 1 to {_MAX_PIXELS} pixels",
            self.box,
        )
        limit = 1 << IM2COL_BITS[len(spatial)] - 1
        for size, (lower, upper, step) in zip(spatial, self.traversals, strict=True):
            fits = -limit <= lower < limit and -limit <= upper < limit
            _require(fits, f"corners from {-limit} to {limit - 1}", (lower, upper))
            _require(
                lower < size + upper, f"corners that leave some of {size} pixels", (lower, upper)
            )
            _require(1 <= step <= _MAX_STEP, f"traversal strides from 1 to {_MAX_STEP}", step)


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap:
    magic, address, element, rank, spatial, swizzle, *numbers = _FORMAT.unpack_from(data)
    if magic != _MAGIC:
        raise UndefinedBehavior("the address of the tensor map holds none")
    sizes, strides, box = (tuple(numbers[i * _MAX_RANK :][:rank]) for i in range(3))
    rest = numbers[3 * _MAX_RANK :]
    traversals = tuple(Traversal(*rest[3 * i : 3 * i + 3]) for i in range(spatial))
    box = box[:2] if spatial else box
    return TensorMap(address, _ELEMENTS[element], sizes, strides, box, swizzle, traversals)


def _require(holds: bool, wanted: str, actual: object) -> None:
    if not holds:
        raise UndefinedBehavior(f"a tensor map needs {wanted}, but has {actual}")


def _padded(values: tuple[int, ...], length: int) -> tuple[int, ...]:
    return values + (0,) * (length - len(values))
