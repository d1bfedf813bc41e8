"""The buffers for accumulators, and for an LHS that was in registers.

Each warpgroup that multiplies has a copy of its own. In TMEM, all its buffers are slices of its
share of one allocation:

    |  warpgroup 0  |  warpgroup 1  |
    | S | O | LHS   | S | O | LHS   |
"""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.memory_limits import TMEM_CELL_BITS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import dialect, layouts
from mosaic_passes.ir.buffers import TMEM_ALLOC, tmem_columns
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import round_up, size_in_bytes
from mosaic_passes.rewrites.common import emit, tmem_shares
from mosaic_passes.rewrites.common.allocator import TMEM_ALIGNMENT, Allocator, Block
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rules.memory import tmem_shape

_CELL_BYTES = TMEM_CELL_BITS // 8


@dataclasses.dataclass(eq=False)
class InTmem:
    type: ir.MemRefType
    layout: TiledLayout
    offset: int
    # Once it is set up.
    view: ir.Value = dataclasses.field(init=False)


@dataclasses.dataclass(eq=False)
class InSmem:
    # With the warpgroups as its first dimension.
    type: ir.MemRefType
    block: Block
    whole: ir.Value = dataclasses.field(init=False)

    def own_view(self) -> ir.Value:
        """Emits the running warpgroup's part."""
        copies, *shape = self.type.shape
        return emit.subview(self.whole, [_own(copies), 0, 0], [1, *shape], drop=[0])


class Storage:
    """Until `set_up`, it only plans."""

    def __init__(self, allocator: Allocator, copies: int) -> None:
        self._allocator, self._copies = allocator, copies
        self._cell = allocator.reserve(_CELL_BYTES, _CELL_BYTES)
        self._in_tmem: list[InTmem] = []
        self._in_smem: list[InSmem] = []
        self._share = 0

    @property
    def columns(self) -> int:
        return self._share * self._copies

    def in_tmem(self, shape: Sequence[int], element: ir.Type, packing: int = 1) -> InTmem:
        rows, columns = shape
        # For a shape that fitting has yet to mend, the layout only tells of the packing.
        layout = layouts.row_per_lane_layout(packing)
        if not tmem_shape.check_shape((rows, columns), packing):
            layout = layouts.tmem_layout(rows, columns, packing, collective=False)
        self._in_tmem.append(buffer := InTmem(_tmem_type(shape, element), layout, self._share))
        self._share += round_up(tmem_columns(buffer.type, layout), TMEM_ALIGNMENT)
        return buffer

    def in_smem(self, shape: Sequence[int], element: ir.Type) -> InSmem:
        type_ = emit.smem_type([self._copies, *shape], element)
        self._in_smem.append(buffer := InSmem(type_, self._allocator.reserve(size_in_bytes(type_))))
        return buffer

    def set_up(self, end: ir.Operation) -> None:
        """Emits a barrier of the whole block too. The TMEM is freed before `end`."""
        allocator, word = self._allocator, emit.integer(32)
        cell = mosaic_gpu.slice_smem(emit.smem_type([], word), self._cell.offset)
        whole = mosaic_gpu.tmem_alloc(_tmem_type([TMEM_LANES, self.columns], word), cell)
        # A kernel that allocates TMEM itself does that later, and must still be allowed to.
        if not allocator.kernel.ops(TMEM_ALLOC):
            mosaic_gpu.tmem_relinquish_alloc_permit(collective=False)
        share = whole
        if isinstance(number := _own(self._copies), ir.Value):
            share = tmem_shares.share(whole, number, self._share)
        for buffer in self._in_tmem:
            part = dialect.slice_tmem(buffer.type, share, buffer.offset, allocator.new_alias_id())
            buffer.view = mosaic_gpu.tmem_layout_cast(part, buffer.layout.to_attribute())
        for staged in self._in_smem:
            offset, alias_id = staged.block.offset, allocator.new_alias_id()
            staged.whole = mosaic_gpu.slice_smem(staged.type, offset, alias_id=alias_id)
        with ir.InsertionPoint(end):
            gpu.barrier()
            mosaic_gpu.tmem_dealloc(whole)


def _own(copies: int) -> ir.Value | int:
    """The warpgroups that multiply lie within so many adjacent ones."""
    if copies == 1:
        return 0
    return arith.index_cast(ir.IndexType.get(), (Index(emit.warpgroup_index()) % copies).value)


def _tmem_type(shape: Sequence[int], element: ir.Type) -> ir.MemRefType:
    return ir.MemRefType.get(shape, element, memory_space=ir.Attribute.parse("#mosaic_gpu.tmem"))
