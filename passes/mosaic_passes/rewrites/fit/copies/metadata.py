"""Gives the junk rows of a sparse MMA legal metadata.

Only seven of the sixteen nibbles are legal, and zero is not among them (PTX ISA, "Sparse
Matrices" of tcgen05.mma.sp). The author's other 64 rows may hold anything. So the copies that
fill the tile in SMEM are changed to fetch the rows in use repeatedly:

    GMEM rows in use --+--> tile rows  0-63
                       +--> tile rows 64-127
"""

import dataclasses
import math
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.buffers import ASYNC_LOAD, COPY_METADATA, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rewrites.common import copies, emit
from mosaic_passes.rewrites.common.rewrite import Declined, require_sole_owner
from mosaic_passes.rules.layout.wording import pallas_name

# For 16-bit operands, a tile mixes the metadata of this many rows.
_ROW_GROUP = 16


@dataclasses.dataclass(frozen=True)
class RepeatedCopy:
    """Its pieces move as many bytes as it did, so its barrier's count still holds."""

    copy: Access
    # The rows in use.
    rows: range

    @property
    def sizes(self) -> dict[int, int]:
        """Of a piece, along the dimensions that are cut."""
        *stages, _, _ = self.copy.view.extents
        cut = {dim: 1 for dim, extent in enumerate(stages) if extent.size > 1}
        return cut | {len(stages): math.gcd(len(self.rows), TMEM_LANES)}

    def apply(self) -> None:
        extents = self.copy.view.extents
        starts = {dim: range(0, extents[dim].size, size) for dim, size in self.sizes.items()}
        copies.split(self.copy, starts, self._piece_at)

    def _piece_at(self, corner: dict[int, int]) -> ir.Operation:
        view, row_dim = self.copy.view, max(corner)
        starts = [corner.get(dim, 0) for dim in view.dims]
        sizes = [self.sizes.get(dim, view.extents[dim].size) for dim in view.dims]
        shifts = corner | {row_dim: self.rows[corner[row_dim] % len(self.rows)]}
        return copies.piece(self.copy, emit.subview(view.value, starts, sizes), self.sizes, shifts)


def family_of(kernel: Kernel, buffer: Buffer) -> list[Buffer]:
    """The metadata buffers in SMEM and TMEM that copies connect with `buffer`."""
    found = [buffer]
    for current in found:
        for access in current.accesses:
            if access.op.name == COPY_METADATA:
                other = kernel.buffer(access.op.operands[1 - access.operand])
                found += [other] if other not in found else []
    return found


def plan_repeats(kernel: Kernel, family: list[Buffer], mmas: list[Mma]) -> Iterator[RepeatedCopy]:
    """`mmas` are those that are padded."""
    in_tmem = [buffer for buffer in family if is_tmem(buffer.type)]
    for buffer in in_tmem:
        _require_whole_tile(kernel, buffer)
    readers = [a for buffer in in_tmem for a in buffer.accesses if a.op.name == TCGEN05_MMA]
    short = [access for access in readers if _height(access) < TMEM_LANES]
    parts = {(access.view.extents[0].start, _height(access)) for access in short}
    if len(parts) > 1:
        raise Declined("MMAs use both halves of one metadata tile; give each a tile of its own")
    if not {Mma(access.op) for access in short} <= set(mmas):
        raise Declined("an MMA on other operands shares the sparse metadata")
    [(first, count)] = parts
    if count % _ROW_GROUP or first % _ROW_GROUP:
        raise Declined(f"sparse metadata can only be repeated in groups of {_ROW_GROUP} rows")
    if len(short) < len(readers):
        # The lower rows are in use, so they must stay, and are legal where they are read.
        if first or not all(map(_is_also_read_in_full, in_tmem)):
            raise Declined(f"a {TMEM_LANES}-row MMA uses other parts of the same metadata")
        return
    for buffer in (buffer for buffer in family if buffer not in in_tmem):
        yield from _repeated_copies(kernel, buffer, range(first, first + count))


def _repeated_copies(kernel: Kernel, buffer: Buffer, rows: range) -> Iterator[RepeatedCopy]:
    require_sole_owner(kernel, buffer)
    for access in buffer.accesses:
        if access.op.name not in (ASYNC_LOAD, COPY_METADATA):
            raise Declined(
                f"a {pallas_name(access.op)} uses the metadata in {buffer}, so its padding "
                "rows cannot be made legal"
            )
        if {buffer.type.shape[-2], access.view.extents[-2].size} != {TMEM_LANES}:
            raise Declined(f"the metadata in {buffer} is not copied in tiles of {TMEM_LANES} rows")
        if access.op.name == ASYNC_LOAD:
            copies.require_plain(access)
            repeated, axes = RepeatedCopy(access, rows), copies.copy_axes(access)
            if any(axes[dim].length != access.view.extents[dim].size for dim in repeated.sizes):
                raise Declined("a copy of the metadata would be split along a partitioned axis")
            yield repeated


def _height(reader: Access) -> int:
    return Mma(reader.op).product.m


def _require_whole_tile(kernel: Kernel, buffer: Buffer) -> None:
    require_sole_owner(kernel, buffer)
    height = buffer.type.shape[0]
    if height > TMEM_LANES or any(view.extents[0].dynamic for view in buffer.views.values()):
        raise Declined(f"the metadata in {buffer} is not a fixed part of one {TMEM_LANES}-row tile")
    for access in buffer.accesses:
        fills_tile = access.op.name == COPY_METADATA and access.view.extents[0].size == height
        if not fills_tile and access.op.name != TCGEN05_MMA:
            raise Declined(f"the metadata in {buffer} does not come from SMEM in whole tiles")


def _is_also_read_in_full(buffer: Buffer) -> bool:
    """Whether 128-row MMAs read all the columns that 64-row ones do."""
    readers = [access for access in buffer.accesses if access.op.name == TCGEN05_MMA]
    full = {access.view.extents[1] for access in readers if _height(access) == TMEM_LANES}
    covers_all = any(columns.size == buffer.type.shape[1] for columns in full)
    return covers_all or all(access.view.extents[1] in full for access in readers)
