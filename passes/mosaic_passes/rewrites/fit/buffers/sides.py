"""A buffer of scales or sparse metadata in TMEM, rebuilt for the pieces of its MMAs.

Each way in which MMAs read it gets a region. That has the same stages, and in each the tiles of one
piece after the other. Every copy into the old buffer fills all the tiles that it has data for.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import stages
from mosaic_passes.analysis.stages import Stages
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import buffers, layouts
from mosaic_passes.ir.buffers import Access, Buffer
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import format_shape, round_up, strides_of
from mosaic_passes.ir.views import Extent, View
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_only,
    require_sole_owner,
)
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.buffers import side_stores, side_tiles, tmem
from mosaic_passes.rewrites.fit.buffers.side_tiles import TILE_CELLS, Format, Tile
from mosaic_passes.rewrites.fit.buffers.storage import (
    Storage,
    start_of,
)
from mosaic_passes.rewrites.fit.buffers.tmem_relays import Relay, Relays
from mosaic_passes.rewrites.fit.choose.choice import starts_of

_COPIES = buffers.COPY_SCALES, buffers.COPY_METADATA


class Reading(NamedTuple):
    """How a fitted MMA reads one of its side operands."""

    format: Format
    # As written. It may have rows and columns to spare.
    shape: tuple[int, ...]
    rows: Padding
    # The rows of each piece.
    pieces: tuple[int, ...]
    columns: Padding

    def tiles(self, corner: Sequence[int], piece: tuple[int, int]) -> Iterator[Tile]:
        """Those of the piece with this start and size, in their order in TMEM."""
        (top, left), width, (used, read, _) = corner, self.format.columns, self.columns
        for column in range(0, read, width):
            counts = [max(min(count - column, width), 0) for count in (used, read)]
            for position in range(piece[0], sum(piece), TMEM_LANES):
                yield Tile(top, self.rows, position, left + column, *counts)

    def cells(self, pieces: Sequence[int]) -> int:
        across = math.ceil(self.columns.padded / self.format.columns)
        return sum(math.ceil(size / TMEM_LANES) for size in pieces) * across * TILE_CELLS


class _Region(NamedTuple):
    reading: Reading
    stages: tuple[Stages, ...]
    start: int

    @property
    def stage_cells(self) -> int:
        return self.reading.cells(self.reading.pieces)

    @property
    def end(self) -> int:
        return self.start + math.prod(each.number for each in self.stages) * self.stage_cells

    def stage_at(self, extents: Sequence[Extent], corner: Sequence[int]) -> int | Index:
        """Emits the column of the stage that begins at this corner of a view."""
        down, across = (
            tmem.as_index(start_of(extent, offset - each.origin, each.pitch))
            for extent, offset, each in zip(extents, corner, self.stages, strict=True)
        )
        stage = tmem.total(down * self.stages[1].number, across)
        return tmem.total(self.start, stage * self.stage_cells)


class _Fill(NamedTuple):
    """What one copy does for one piece, in the stage that begins at `corner` of its destination."""

    region: _Region
    corner: tuple[int, ...]
    # Of the piece, in its stage.
    column: int
    tiles: tuple[Tile, ...]
    # None if the tiles are those of the source, or come from registers.
    relay: Relay | None


class RebuiltSide(Storage):
    def __init__(
        self, allocator: Allocator, buffer: Buffer, readers: Mapping[Reading, list[ir.Value]]
    ) -> None:
        super().__init__(buffer)
        self._relays = Relays(allocator)
        require_allocated_here(buffer)
        require_sole_owner(allocator.kernel, buffer)
        require_only(buffer, (*_COPIES, TCGEN05_MMA))
        self._regions: dict[Reading, _Region] = {}
        self._cells = 0
        for reading, values in readers.items():
            found = tuple(self._stages(values, dim) for dim in range(2))
            self._regions[reading] = region = _Region(reading, found, self._cells)
            self._cells = region.end
        self._fills = {
            access: [fill for each in self._regions.values() for fill in self._plan(access, each)]
            for access in buffer.accesses
            if access.op.name in _COPIES
        }
        self._alias_id = allocator.new_alias_id()
        allocator.grow_tmem(buffer, self._cells)

    @property
    def gathering(self) -> list[ir.Operation]:
        """The copies that take the slow way."""
        return [
            copy.op
            for copy, fills in self._fills.items()
            if side_stores.is_staged(copy.op) or any(fill.relay for fill in fills)
        ]

    def _stages(self, values: list[ir.Value], dim: int) -> Stages:
        extents = [self.buffer.views[value].extents[dim] for value in values]
        if found := stages.holding(self.buffer, extents, self.buffer.type.shape[dim]):
            return found
        raise self._misaligned()

    def _misaligned(self) -> Declined:
        return Declined(f"the copies into {self.buffer} are not known to fill whole parts of MMAs")

    def _plan(self, copy: Access, region: _Region) -> Iterator[_Fill]:
        format_, source = region.reading.format, copy.op.operands[0]
        if not (is_staged := side_stores.is_staged(copy.op)):
            _require_tiles(copy, format_)
        spans = zip(copy.view.extents, region.stages, strict=True)
        for corner in itertools.product(*itertools.starmap(self._filled, spans)):
            column = 0
            for piece in starts_of(region.reading.pieces):
                tiles = tuple(region.reading.tiles(corner, piece))
                # JAX copies from a slice of the source only if that has all its columns.
                is_whole = len({tile.left for tile in tiles}) == source.type.shape[1]
                is_direct = is_whole and all(tile.is_in(source, format_) for tile in tiles)
                relay = None if is_direct or is_staged else self._relay(copy.op, format_, tiles)
                yield _Fill(region, corner, column, tiles, relay)
                column += len(tiles) * TILE_CELLS

    def _filled(self, extent: Extent, each: Stages) -> list[int]:
        """Where the stages begin that a copy fills, counted from its own start."""
        begins = [each.origin + number * each.pitch for number in range(each.number)]
        options = {
            tuple(at - start for at in begins if -each.size < at - start < extent.size)
            for start in stages.starts(self.buffer, extent)
        }
        if len(options) != 1:
            raise self._misaligned()
        [offsets] = options
        if not all(0 <= offset <= extent.size - each.size for offset in offsets):
            raise self._misaligned()
        return list(offsets)

    def _relay(self, copy: ir.Operation, format_: Format, tiles: tuple[Tile, ...]) -> Relay:
        if any(tile.left % format_.unit for tile in tiles):
            raise self._misaligned()
        shape = len(tiles), 1, 1, *format_.in_smem
        return self._relays.reserve(copy, shape, Transforms(), (format_, tiles))

    def _new_root(self, old: ir.Operation) -> ir.Value:
        type_, layout = (
            tmem.cells_type(self.buffer.type, self._cells),
            layouts.row_per_lane_layout(1),
        )
        return tmem.laid_out(old.operands[0], self.buffer.offset, type_, layout, self._alias_id)

    def _part(
        self, whole: ir.Value, view: View, offsets: Sequence[int], sizes: Sequence[int]
    ) -> ir.Value:
        """The stages differ by region, so every view stands for all the cells."""
        return whole

    def _cuts(self, view: View, shape: Sequence[int]) -> tuple[int, int]:
        return 0, shape[0]

    def _at(self, old: ir.Value, column: int | Index, shape: Sequence[int]) -> ir.Value:
        """Layout inference gives it the layout that its op needs."""
        source = tmem.cells_from(self.part(old, (), ()), column)
        return mosaic_gpu.slice_tmem(tmem.shaped_like(self.buffer.type, shape), source, 0)

    def piece(
        self, old: ir.Value, reading: Reading, rows: tuple[int, int], columns: tuple[int, int]
    ) -> ir.Value:
        """Emits the operand for the piece of an MMA with these starts and sizes."""
        earlier = reading.pieces[: starts_of(reading.pieces).index(rows)]
        height = round_up(rows[1], TMEM_LANES)
        along = columns[0] * TILE_CELLS // reading.format.columns * height // TMEM_LANES
        stage = self._regions[reading].stage_at(self.buffer.views[old].extents, (0, 0))
        column = tmem.total(stage, reading.cells(earlier) + along)
        return self._at(old, column, (height, columns[1]))

    def replace_copies(self) -> None:
        for copy, fills in self._fills.items():
            with ir.InsertionPoint(copy.op), copy.op.location:
                for fill in fills:
                    self._fill(copy, fill)
            copy.op.erase()

    def _fill(self, copy: Access, fill: _Fill) -> None:
        format_, source = fill.region.reading.format, copy.op.operands[0]
        start = tmem.total(fill.region.stage_at(copy.view.extents, fill.corner), fill.column)

        def copy_tiles(tiles: ir.Value, column: int | Index) -> None:
            down, across, *_ = tiles.type.shape
            shape = down * TMEM_LANES, across * format_.columns
            emit.clone(copy.op, {0: tiles, 1: self._at(copy.view.value, column, shape)})

        if side_stores.is_staged(copy.op):
            whole, sizes = (
                self.part(copy.view.value, (), ()),
                (TMEM_LANES, len(fill.tiles) * TILE_CELLS),
            )
            cells = emit.subview(whole, (0, tmem.as_start(start)), sizes)
            side_stores.store(source, format_, fill.tiles, cells)
            return
        if not fill.relay:
            first, (_, across, *tile) = fill.tiles[0], source.type.shape
            corner = (first.top + first.position) // TMEM_LANES, 0, 0, 0
            copy_tiles(
                emit.subview(source, corner, (len(fill.tiles) // across, across, *tile)), start
            )
            return
        slot = self._relays.slot(fill.relay, source)
        side_tiles.gather(copy.op, format_, fill.tiles, slot)
        for number in range(len(fill.tiles)):
            one = emit.subview(slot, (number, 0, 0, 0, 0), [1, *slot.type.shape[1:]], [0])
            copy_tiles(one, tmem.total(start, number * TILE_CELLS))


def _require_tiles(copy: Access, format_: Format) -> None:
    source, (rows, columns) = copy.op.operands[0], copy.view.value.type.shape
    shape = [math.ceil(rows / TMEM_LANES), math.ceil(columns / format_.columns), *format_.in_smem]
    if side_tiles.is_paired(source) and rows == 2 * TMEM_LANES:
        shape = [1, shape[1], *source.type.shape[2:]]
    if source.type.shape != shape or strides_of(source.type)[2:] != [shape[-1], 1]:
        raise Declined(
            f"{format_shape((rows, columns))} {format_.name} come from tiles of "
            f"{format_shape(shape)} in SMEM, but these are {format_shape(source.type.shape)}"
        )
