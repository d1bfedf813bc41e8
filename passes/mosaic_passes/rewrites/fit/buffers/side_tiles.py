"""The tiles in which scales and sparse metadata go from SMEM to TMEM, and how to make new ones.

A tile has 128 rows. Where an MMA needs one that the author's do not hold as it is, threads gather
it in a relay. Its junk rows repeat the last row in use, and the padding of K gets a filler.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.hardware import memory_limits as limits
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import strides_of
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.buffers.tmem_relays import Memory, filling

# The columns of TMEM that a tile of either kind takes.
TILE_CELLS = 4


class Format(NamedTuple):
    """A row consists of units. The offset of one in its tile is that of its row plus its own."""

    name: str
    columns: int
    in_smem: tuple[int, int]
    bits: int
    unit_bits: int
    row_offset: Callable[[Index], Index]
    unit_offsets: tuple[int, ...]
    filler: int
    # In TMEM: the row and the column of a lane's element of this number.
    element_at: Callable[[Index, int], tuple[Index, Index]]

    @property
    def unit(self) -> int:
        return self.unit_bits // self.bits

    @property
    def tile_bytes(self) -> int:
        return TMEM_LANES * self.columns * self.bits // 8


# Zero times a scale of NaN would be NaN, and no type has that with every bit clear.
SCALES = Format(
    "scales",
    limits.SCALE_TILE[1],
    limits.SCALE_SMEM_TILE,
    bits=8,
    unit_bits=8,
    row_offset=lambda row: row % 32 * 16 + row // 32 * 4,
    unit_offsets=(0, 1, 2, 3),
    filler=0,
    element_at=lambda lane, n: (lane % 32 + n // 4 * 32, Index(emit.i32(n % 4))),
)
# The filler picks the first two of every four elements. Zero would be illegal.
METADATA = Format(
    "sparse metadata",
    limits.METADATA_TILE[1],
    limits.METADATA_TILE,
    bits=2,
    unit_bits=16,
    row_offset=lambda row: row * 16,
    unit_offsets=tuple(range(0, 16, 2)),
    filler=0x4444,
    element_at=lambda lane, n: (lane, Index(emit.i32(n))),
)
# For 16-bit operands, rows i and i + 8 share their cells.
MIXED_METADATA = METADATA._replace(
    row_offset=lambda row: (row // 16 * 16 + row % 8) * 16 + row // 8 % 2 * 2,
    unit_offsets=tuple(unit % 2 * 128 + unit // 2 * 4 for unit in range(8)),
    element_at=lambda lane, n: (
        lane // 16 * 16 + lane % 8 + n // 8 % 2 * 8,
        lane // 8 % 2 * 8 + (n // 16 * 16 + n % 8),
    ),
)


@dataclasses.dataclass(frozen=True)
class Tile:
    """One that an MMA needs, in terms of the source of a copy."""

    # Where the MMA's own rows begin in the source, how they are padded, and the first one here.
    top: int
    rows: Padding
    position: int
    # Its first column in the source. So many are the author's, and so many are read.
    left: int
    used: int
    read: int

    def is_in(self, source: ir.Value, format_: Format) -> bool:
        """Whether it is one of the source's tiles."""
        last = self.position + (0 if format_ is SCALES else TMEM_LANES - 1)
        return (
            not (self.rows.interleave or is_paired(source))
            and last < self.rows.size
            and (self.top + self.position) % TMEM_LANES == self.left % format_.columns == 0
            and self.used == self.read
        )


def is_paired(source: ir.Value) -> bool:
    """Whether it has each block's half of N in a tile of its own."""
    return tuple(source.type.shape[2:]) == limits.PAIRED_SCALE_SMEM_TILE


def gather(copy: ir.Operation, format_: Format, tiles: Sequence[Tile], slot: ir.Value) -> None:
    """Emits the filling of a relay's slot with `tiles`."""
    with filling(copy, slot, [Transforms()] * 2, TMEM_LANES) as (row, memories):
        for memory, (number, tile) in itertools.product(memories, enumerate(tiles)):
            units = _units(copy.operands[0], memory, format_, tile, row)
            start = memory.slot([emit.i32(number), *[emit.i32(0)] * (slot.type.rank - 1)])
            start += format_.row_offset(row)
            for offset, unit in zip(format_.unit_offsets, units, strict=False):
                memory.store(start + offset, format_.unit_bits, unit)


def _units(
    source: ir.Value, memory: Memory, format_: Format, tile: Tile, row: Index
) -> list[ir.Value]:
    """Emits one row of a tile, as far as it is read."""
    start = memory.source([emit.i32(0)] * source.type.rank)
    down, across = (stride * format_.bits // 8 for stride in strides_of(source.type)[:2])
    element = tile.rows.element(row + tile.position)
    row = Index(arith.minui(element.value, emit.i32(tile.rows.size - 1)))
    if is_paired(source):
        half, down = tile.rows.size // 2, format_.tile_bytes
        row = row // half * TMEM_LANES + row % half
    row += tile.top
    start += row // TMEM_LANES * down + format_.row_offset(row % TMEM_LANES)

    def unit_at(column: int) -> ir.Value:
        if (kept := min(tile.used - column, format_.unit)) <= 0:
            return emit.i32(format_.filler)
        number, within = divmod(tile.left + column, format_.columns)
        address = start + (number * across + format_.unit_offsets[within // format_.unit])
        unit = memory.load(address, format_.unit_bits)
        mask = (1 << kept * format_.bits) - 1
        return arith.ori(arith.andi(unit, emit.i32(mask)), emit.i32(format_.filler & ~mask))

    return [unit_at(column) for column in range(0, tile.read, format_.unit)]
