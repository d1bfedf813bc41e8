"""Gives the junk rows legal sparse metadata.

Only seven of the sixteen nibbles are legal, and zero is not among them (PTX ISA, "Sparse
Matrices" of tcgen05.mma.sp). The author's other 64 rows may hold anything. So the copies that
fill the tile in SMEM are changed to fetch the rows in use repeatedly:

    GMEM rows in use --+--> tile rows  0-63
                       +--> tile rows 64-127
"""

import math

from mosaic_passes.ir.buffers import ASYNC_LOAD, COPY_METADATA, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rewrites.common.copies import CopySplit
from mosaic_passes.rewrites.common.rewrite import Declined, require_sole_owner
from mosaic_passes.rewrites.pad_m.group import FULL, MetadataFamily
from mosaic_passes.rewrites.pad_m.tmem import make_full_height

# For 16-bit operands, a tile mixes the metadata of this many rows.
_ROW_GROUP = 16


class MetadataPadding:
    def __init__(self, kernel: Kernel, family: MetadataFamily, may_grow: bool = False) -> None:
        """With `may_grow`, the caller makes room for buffers that have only the rows in use."""
        self._tmem = [buffer for buffer in family.buffers if is_tmem(buffer.type)]
        for buffer in self._tmem:
            _require_whole_tile(kernel, buffer, may_grow)
        readers = [a for buffer in self._tmem for a in buffer.accesses if a.op.name == TCGEN05_MMA]
        short = [access for access in readers if _height(access) < FULL]
        parts = {(access.view.extents[0].start, _height(access)) for access in short}
        if len(parts) > 1:
            raise Declined("MMAs use both halves of one metadata tile; give each a tile of its own")
        [(self._half, self._rows)] = parts
        self._piece = math.gcd(self._rows, FULL)
        if self._piece % _ROW_GROUP or self._half % _ROW_GROUP:
            raise Declined(f"sparse metadata can only be repeated in groups of {_ROW_GROUP} rows")

        self._splits: list[tuple[CopySplit, int]] = []
        if len(short) < len(readers):
            # The lower rows are in use, so they must stay, and are legal where they are read.
            if self._half or not all(map(_is_also_read_in_full, self._tmem)):
                raise Declined(f"a {FULL}-row MMA uses other parts of the same metadata")
            return
        for buffer in family.buffers:
            if not is_tmem(buffer.type):
                self._plan_copies(kernel, buffer)

    def _plan_copies(self, kernel: Kernel, buffer: Buffer) -> None:
        require_sole_owner(kernel, buffer)
        row_dim = buffer.type.rank - 2
        piece = {**dict.fromkeys(range(row_dim), 1), row_dim: self._piece}
        for access in buffer.accesses:
            if access.op.name not in (ASYNC_LOAD, COPY_METADATA):
                raise Declined(
                    f"the metadata in {buffer} is an operand of {access.op.name}, so its padding "
                    "rows cannot be made legal"
                )
            if (buffer.type.shape[row_dim], access.view.extents[row_dim].size) != (FULL, FULL):
                raise Declined(f"the metadata in {buffer} is not copied in tiles of {FULL} rows")
            if access.op.name == ASYNC_LOAD:
                self._splits.append((CopySplit(access, piece), row_dim))

    def apply(self) -> None:
        for buffer in self._tmem:
            make_full_height(buffer)
        for split, row_dim in self._splits:
            split.apply(repeat={row_dim: self._half}, period=self._rows // self._piece)


def _height(reader: Access) -> int:
    return Mma(reader.op).shapes.accumulator[0]


def _require_whole_tile(kernel: Kernel, buffer: Buffer, may_grow: bool) -> None:
    require_sole_owner(kernel, buffer)
    height = buffer.type.shape[0]
    if height > FULL or (height < FULL and not may_grow):
        raise Declined(f"the metadata is {buffer}, not part of a {FULL}-row tile")
    for view in buffer.views.values():
        if view.extents[0].dynamic:
            raise Declined("the metadata is not a fixed half of its tile")
    for access in buffer.accesses:
        fills_tile = access.op.name == COPY_METADATA and access.view.extents[0].size == height
        if not fills_tile and access.op.name != TCGEN05_MMA:
            raise Declined(f"the metadata in {buffer} does not come from SMEM in whole tiles")


def _is_also_read_in_full(buffer: Buffer) -> bool:
    """Whether 128-row MMAs read all the columns that 64-row ones do."""
    readers = [access for access in buffer.accesses if access.op.name == TCGEN05_MMA]
    full = {access.view.extents[1] for access in readers if _height(access) == FULL}
    covers_all = any(columns.size == buffer.type.shape[1] for columns in full)
    return covers_all or all(access.view.extents[1] in full for access in readers)
