"""The descriptor that TMA copies by. Its 128 bytes are opaque, so the encoding is our own."""

import dataclasses
import functools
import struct

from mosaic_sim.errors import UndefinedBehavior

SIZE = 128
ELEMENT_BYTES = {
    **{"u8": 1, "u16": 2, "u32": 4, "s32": 4, "u64": 8, "s64": 8},
    **{"f16": 2, "bf16": 2, "f32": 4, "f64": 8},
}
_MAGIC = b"TMAP"
_MAX_RANK = 5
_FORMAT = struct.Struct("<4sQBBB5Q5Q5H")


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A tiled map. As in PTX, the contiguous dimension comes first."""

    address: int
    element: str
    sizes: tuple[int, ...]
    # In bytes. The first is the element's size.
    strides: tuple[int, ...]
    box: tuple[int, ...]
    # In bytes; 16 is none.
    swizzle: int = 16

    def encode(self) -> bytes:
        rank = len(self.sizes)
        padding = (0,) * (_MAX_RANK - rank)
        header = _MAGIC, self.address, list(ELEMENT_BYTES).index(self.element), rank, self.swizzle
        dimensions = *self.sizes, *padding, *self.strides, *padding, *self.box, *padding
        return _FORMAT.pack(*header, *dimensions).ljust(SIZE, b"\0")


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap:
    magic, address, element, rank, swizzle, *dimensions = _FORMAT.unpack_from(data)
    if magic != _MAGIC:
        raise UndefinedBehavior("the address of the tensor map holds none")
    sizes, strides, box = (tuple(dimensions[i * _MAX_RANK :][:rank]) for i in range(3))
    return TensorMap(address, list(ELEMENT_BYTES)[element], sizes, strides, box, swizzle)
