"""A padded buffer in TMEM. Beyond 128 rows, each further 128 get columns of their own."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import dialect, layouts
from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import integers_attribute, owner, strides_of
from mosaic_passes.ir.views import SUBVIEW, TMEM_LAYOUT_CAST, View
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_only,
    require_sole_owner,
)
from mosaic_passes.rewrites.fit.buffers.storage import Storage, start_of
from mosaic_passes.rewrites.fit.ties import used_size
from mosaic_passes.rules.memory import tmem_shape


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
    is_lhs = any(a.op.name == TCGEN05_MMA and a.operand == LHS for a in buffer.accesses)
    return 32 // buffer.bits if is_lhs else 1


def require_paddable(kernel: Kernel, buffer: Buffer) -> None:
    require_sole_owner(kernel, buffer)
    require_only(buffer, (LOAD_TMEM, STORE_TMEM, TCGEN05_MMA))
    if any("reduce" in access.op.attributes for access in buffer.accesses):
        raise Declined("a load from TMEM reduces as it loads")
    if any(access.view.extents[0].size != used_size(buffer, 0) for access in buffer.accesses):
        raise Declined(f"JAX cannot slice {buffer} by rows")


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
        self, allocator: Allocator, buffer: Buffer, shape: Sequence[int], collective: bool
    ) -> None:
        super().__init__(buffer)
        require_allocated_here(buffer)
        require_paddable(allocator.kernel, buffer)
        rows, self._columns = shape
        self._rows, packing = min(rows, TMEM_LANES), packing_of(buffer)
        self._shape = self._rows, self._columns * rows // self._rows
        if rows % self._rows or tmem_shape.check_shape(self._shape, packing):
            raise Declined(f"{buffer} holds padded values, whose shape does not suit TMEM")
        self._layout = layouts.tmem_layout(*self._shape, packing, collective)
        self._alias_id = allocator.new_alias_id()
        allocator.grow_tmem(buffer, self._rows * self._shape[1] // (TMEM_LANES * packing))

    def _new_root(self, old: ir.Operation) -> ir.Value:
        like = self.buffer.type
        type_ = ir.MemRefType.get(self._shape, like.element_type, memory_space=like.memory_space)
        root = dialect.slice_tmem(
            type_, old.operands[0], self.buffer.offset, alias_id=self._alias_id
        )
        return mosaic_gpu.tmem_layout_cast(root, self._layout.to_attribute())

    def _part(
        self, whole: ir.Value, view: View, offsets: Sequence[int], sizes: Sequence[int]
    ) -> ir.Value:
        row, column = offsets
        start = start_of(view.extents[1], row // self._rows * self._columns + column)
        return emit.subview(whole, (0, start), sizes)

    def _cuts(self, view: View, shape: Sequence[int]) -> tuple[int, int]:
        return 0, self._rows
