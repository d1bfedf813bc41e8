"""A padded buffer in TMEM. Each stage, and each further 128 rows of one, gets columns of its own.

written   | stage 0 | stage 1 |
padded    | stage 0 | pad | stage 1 | pad |
"""

import functools
import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.stages import stages_of, start_facts
from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import dialect, layouts
from mosaic_passes.ir.buffers import COPY_DATA, LOAD_TMEM, STORE_TMEM, TMEM_ALLOC, Access, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import attribute_value, integers_attribute, owner, round_up, strides_of
from mosaic_passes.ir.vectors import transferred
from mosaic_passes.ir.views import SUBVIEW, TMEM_LAYOUT_CAST, View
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
from mosaic_passes.rewrites.fit.buffers.storage import Start, Storage, start_of
from mosaic_passes.rewrites.fit.buffers.tmem_relays import Relays
from mosaic_passes.rewrites.fit.buffers.to_tmem import CopyToTmem
from mosaic_passes.rules.memory import tmem_shape

# The rows and columns that a load or a store moves are multiples of these.
GRANULES = TMEM_LANES, 8
# A buffer starts at a multiple of so many cells.
ALIGNMENT = 4


def register_layout(buffer: Buffer, shape: Sequence[int], collective: bool) -> TiledLayout:
    """One that JAX can load from, and store to, a buffer of this shape."""
    rows, columns = shape
    if rows < TMEM_LANES:
        return layouts.paired_halves_layout(columns) if collective else layouts.WGMMA_LAYOUT
    if buffer.bits >= 16:
        return layouts.TCGEN05_LAYOUT
    return layouts.row_per_lane_layout(packing_of(buffer))


def packing_of(buffer: Buffer) -> int:
    if buffer.tmem_layout:
        return buffer.tmem_layout.vector_length
    return 32 // buffer.bits if _is_lhs(buffer) else 1


def _is_lhs(buffer: Buffer) -> bool:
    return any(a.op.name == TCGEN05_MMA and a.operand == LHS for a in buffer.accesses)


def is_partial(buffer: Buffer, view: View, dim: int) -> bool:
    """Whether the view has less than its stage."""
    return view.extents[dim].size < stages_of(buffer, dim).size


def can_be_rounded_up(buffer: Buffer, access: Access, dim: int) -> bool:
    """Whether a load or a store of a part may go on to the end of a granule."""
    extent, stages, granule = access.view.extents[dim], stages_of(buffer, dim), GRANULES[dim]
    offsets, alignment = stages.offsets(buffer, extent), packing_of(buffer) if dim else granule
    if any(offset % alignment for offset in offsets):
        return False
    if extent.size % granule == 0 or offsets[0] + extent.size == stages.size:
        return True
    # It reads its neighbours, which races with nothing as long as they are written with it.
    writes = (each.view for each in buffer.accesses if each.may_write)
    return not any(is_partial(buffer, view, dim) for view in writes)


@derived
def is_collective(kernel: Kernel) -> bool:
    return any(attribute_value(op, "collective") for op in kernel.ops(TMEM_ALLOC))


def shaped_like(like: ir.MemRefType, shape: Sequence[int]) -> ir.MemRefType:
    return ir.MemRefType.get(shape, like.element_type, memory_space=like.memory_space)


def cells_type(like: ir.MemRefType, columns: int) -> ir.MemRefType:
    """Of all lanes, with an element for each cell."""
    return ir.MemRefType.get(
        (TMEM_LANES, columns), emit.integer(32), memory_space=like.memory_space
    )


def laid_out(
    source: ir.Value, offset: int, type_: ir.MemRefType, layout: TiledLayout, alias_id: int
) -> ir.Value:
    """Emits a buffer that begins at this column of `source`."""
    root = dialect.slice_tmem(type_, source, offset, alias_id=alias_id)
    return mosaic_gpu.tmem_layout_cast(root, layout.to_attribute())


def cells_from(cells: ir.Value, column: int | Index) -> ir.Value:
    """Emits a source for `laid_out`. JAX slices few layouts, but takes any from such a slice."""
    return emit.subview(cells, (0, as_start(column)), (TMEM_LANES, 1))


def as_index(start: Start) -> int | Index:
    return start if isinstance(start, int) else Index(start)


def as_start(index: int | Index) -> Start:
    return index if isinstance(index, int) else index.value


def total(*terms: int | Index) -> int | Index:
    """Emits their sum, unless it is a constant."""
    constant = sum(term for term in terms if isinstance(term, int))
    if not (variable := [term for term in terms if isinstance(term, Index)]):
        return constant
    summed = functools.reduce(Index.__add__, variable)
    return summed + constant if constant else summed


def require_paddable(kernel: Kernel, buffer: Buffer) -> None:
    require_sole_owner(kernel, buffer)
    require_only(buffer, (LOAD_TMEM, STORE_TMEM, COPY_DATA, TCGEN05_MMA))
    if any("reduce" in access.op.attributes for access in buffer.accesses):
        raise Declined("a load from TMEM reduces as it loads")


def make_room_for_all_lanes(buffer: Buffer, allocator: Allocator) -> None:
    """For scales and sparse metadata, which keep their layout."""
    if buffer.type.shape[0] < TMEM_LANES:
        require_allocated_here(buffer)
        if (layout := buffer.tmem_layout) is None:
            raise Declined(f"{buffer} has no layout")
        cells = buffer.type.shape[1] * layout.replication
        allocator.grow_tmem(buffer, math.ceil(cells / layout.vector_length))


def make_full_height(buffer: Buffer, layout: TiledLayout | None) -> None:
    """Makes every view of a buffer span all lanes. Without a `layout`, it keeps its own."""
    for view in buffer.views.values():
        old, op = view.value.type, owner(view.value)
        offset = None if emit.static_offset(old) is None else view.extents[1].start
        shape = TMEM_LANES, old.shape[1]
        view.value.set_type(emit.strided_like(old, shape, strides_of(old), offset))
        if op.name == SUBVIEW:
            for name, row in (("static_offsets", 0), ("static_sizes", TMEM_LANES)):
                op.attributes[name] = ir.DenseI64ArrayAttr.get(
                    [row, integers_attribute(op, name)[1]]
                )
        elif op.name == TMEM_LAYOUT_CAST and layout:
            op.attributes["new_layout"] = layout.to_attribute()


class PaddedTmem(Storage):
    def __init__(
        self, allocator: Allocator, buffer: Buffer, paddings: Sequence[Padding], collective: bool
    ) -> None:
        """`paddings` are those of a stage. It has no memory before `allocate`."""
        super().__init__(buffer)
        require_allocated_here(buffer)
        require_paddable(allocator.kernel, buffer)
        self._stages = stages_of(buffer, 0), stages_of(buffer, 1)
        self._packing, self._columns, rows = packing_of(buffer), paddings[1], paddings[0].padded
        self._rows, self._is_lhs = min(rows, TMEM_LANES), _is_lhs(buffer)
        shape = self._rows, self._columns.padded
        if rows % self._rows or tmem_shape.check_shape(shape, self._packing):
            raise Declined(f"{buffer} holds padded values, whose shape does not suit TMEM")
        self._layout = layouts.tmem_layout(*shape, self._packing, collective)
        # A band is up to 128 rows of a stage.
        self._bands_in_stage = rows // self._rows
        self._bands = self._bands_in_stage * math.prod(stages.number for stages in self._stages)
        self._pitch = max([self._columns.padded, *map(self._reach, buffer.accesses)])
        self._per_cell = self._packing * TMEM_LANES // self._rows
        if self._bands > 1:
            self._pitch = round_up(self._pitch, ALIGNMENT * self._per_cell)
        self._alias_ids = allocator.new_alias_id(), allocator.new_alias_id()
        copies = [access for access in buffer.accesses if access.op.name == COPY_DATA]
        if copies and (self._rows < TMEM_LANES or self._columns.interleave):
            raise Declined(f"{buffer} holds padded values, whose shape does not suit TMEM")
        relays, shape = Relays(allocator), (rows, self._columns.padded)
        self.copies = [CopyToTmem(allocator.kernel, relays, copy, shape) for copy in copies]

    @property
    def band_cells(self) -> int:
        return self._pitch // self._per_cell

    def allocate(self, allocator: Allocator, band_cells: int, may_overlap: bool) -> None:
        """`band_cells` may be more than its own."""
        self._pitch = band_cells * self._per_cell
        allocator.grow_tmem(self.buffer, self.cells, may_overlap=may_overlap)

    @property
    def cells(self) -> int:
        return self._bands * self.band_cells

    def install(self) -> None:
        super().install()
        for copy in self.copies:
            copy.apply(self.part)

    @property
    def _is_nested(self) -> bool:
        return self._rows < TMEM_LANES and self._bands > 1

    def _reach(self, access: Access) -> int:
        """How many columns of its stage an access needs. Declines one that cannot be made."""
        buffer, view = self.buffer, access.view
        partial = [dim for dim in range(2) if is_partial(buffer, view, dim)]
        if partial and (
            access.op.name not in (LOAD_TMEM, STORE_TMEM)
            or self._rows < TMEM_LANES
            or not all(can_be_rounded_up(buffer, access, dim) for dim in partial)
        ):
            raise Declined(f"a part of {buffer} would need padding")
        if 1 not in partial:
            return 0
        if self._columns.interleave:
            if self._run(view) % GRANULES[1]:
                raise Declined(f"a part of {buffer} would need padding")
            return 0
        extent = view.extents[1]
        return self._stages[1].offsets(buffer, extent)[-1] + round_up(extent.size, GRANULES[1])

    def _run(self, view: View) -> int:
        """The columns of a part lie together in runs of this length."""
        extent, padding = view.extents[1], self._columns
        if not padding.interleave:
            return round_up(extent.size, GRANULES[1])
        offsets = self._stages[1].offsets(self.buffer, extent)
        return math.gcd(extent.size, padding.limit, padding.interleave // 2, *offsets)

    def _type(self, columns: int) -> ir.MemRefType:
        return shaped_like(self.buffer.type, (self._rows, columns))

    def _new_root(self, old: ir.Operation) -> ir.Value:
        type_, layout = self._type(self._bands * self._pitch), self._layout
        if self._is_nested:
            type_ = cells_type(type_, self.cells)
            layout = layouts.row_per_lane_layout(1)
        return laid_out(old.operands[0], self.buffer.offset, type_, layout, self._alias_ids[0])

    def _place(self, view: View, dim: int) -> tuple[int | Index, int | Index]:
        """Emits the number of a view's stage, and where in that it starts."""
        stages, extent = self._stages[dim], view.extents[dim]
        modulus, remainder, _ = start_facts(self.buffer, extent)
        if not modulus:
            return divmod(remainder - stages.origin, stages.pitch)
        start = as_index(start_of(extent, -stages.origin))
        if stages.number == 1:
            return 0, start
        offsets = stages.offsets(self.buffer, extent)
        return start // stages.pitch, offsets[0] if len(offsets) == 1 else start % stages.pitch

    def _part(
        self, whole: ir.Value, view: View, offsets: Sequence[int], sizes: Sequence[int]
    ) -> ir.Value:
        (down, row), (across, column) = self._place(view, 0), self._place(view, 1)
        stage = total(down * self._stages[1].number, across)
        band = total(stage * self._bands_in_stage, total(row, offsets[0]) // self._rows)
        if self._is_nested:
            source = cells_from(whole, band * self.band_cells)
            return laid_out(source, 0, self._type(sizes[1]), self._layout, self._alias_ids[1])
        column = total(column, offsets[1])
        if self._columns.interleave and is_partial(self.buffer, view, 1):
            column = _interleaved(column, self._columns)
        start = total(band * self._pitch, column)
        if self._packing > 1:  # JAX has to see that it starts at a cell.
            start = start // self._packing * self._packing
        return emit.subview(whole, (0, as_start(start)), sizes)

    def _cuts(self, view: View, shape: Sequence[int]) -> tuple[int, int]:
        return 0, self._rows

    def rewrite_transfer(self, op: ir.Operation) -> None:
        value, memref = transferred(op)
        view = self.buffer.views[memref]
        if not is_partial(self.buffer, view, 1):
            super().rewrite_transfer(op)
            return
        sizes = self._rows, self._run(view)
        columns = range(0, view.extents[1].size, sizes[1])
        with ir.InsertionPoint(op), op.location:
            bands = []
            for row in range(0, value.type.shape[0], self._rows):
                parts = {(row, c): self.part(memref, (row, c), sizes) for c in columns}
                if op.name == LOAD_TMEM:
                    bands.append(_loaded(op, list(parts.values()), value.type.shape[1]))
                    continue
                for corner, part in parts.items():
                    emit.clone(op, {0: emit.vector_part(value, corner, sizes), 1: part})
                if self._is_lhs:
                    self._clear_padding(op, view, row)
            if bands:
                value.replace_all_uses_with(dialect.concatenate(bands, 0))
        op.erase()

    def _clear_padding(self, store: ir.Operation, view: View, row: int) -> None:
        """The store that has the last column of an LHS also zeroes the padding of K."""
        stages, extent = self._stages[1], view.extents[1]
        offsets, last = stages.offsets(self.buffer, extent), stages.size - extent.size
        covered = round_up(extent.size, GRANULES[1])
        sizes = self._rows, self._columns.padded - last - covered
        if last not in offsets or sizes[1] <= 0:
            return
        _, column = self._place(view, 1)
        is_last = None if isinstance(column, int) else arith.xori(column.is_below(last), _true())
        with emit.when(is_last):
            zeros = emit.splat(ir.VectorType.get(sizes, self.buffer.type.element_type), 0)
            part = self.part(view.value, (row, covered), sizes)
            emit.clone(store, {0: emit.layout_cast(zeros, self._layout), 1: part})


def _true() -> ir.Value:
    return dialect.constant(emit.integer(1), 1)


def _interleaved(element: int | Index, padding: Padding) -> int | Index:
    """Where an element of a collective accumulator lies. `Padding.element` is the inverse."""
    half, block, rank = padding.interleave // 2, element // padding.limit, element % padding.limit
    return total(rank // half * padding.interleave, block * half, rank % half)


def _loaded(load: ir.Operation, parts: list[ir.Value], columns: int) -> ir.Value:
    """Emits the parts side by side. Where they end before `columns`, the first is the junk."""
    values = [emit.clone(load, {0: part}).results[0] for part in parts]
    rows, width = parts[0].type.shape
    for value in values:
        value.set_type(ir.VectorType.get((rows, width), value.type.element_type))
    for start in range(len(parts) * width, columns, width):
        values.append(emit.vector_part(values[0], (0, 0), (rows, min(width, columns - start))))
    return dialect.concatenate(values, 1)
