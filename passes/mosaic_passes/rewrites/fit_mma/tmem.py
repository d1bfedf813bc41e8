"""A padded buffer in TMEM. Beyond 128 rows, each further 128 get columns of their own."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import dialect, layouts
from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.views import View
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rewrites.fit_mma.storage import Storage, start_of
from mosaic_passes.rewrites.fit_mma.ties import used_size
from mosaic_passes.rewrites.pad_m.tmem import packing_of
from mosaic_passes.rules.memory import tmem_shape


def register_layout(buffer: Buffer, shape: Sequence[int], collective: bool) -> TiledLayout:
    """One that JAX can load from, and store to, a buffer of this shape."""
    rows, columns = shape
    if rows < TMEM_LANES:
        return layouts.paired_halves_layout(columns) if collective else layouts.WGMMA_LAYOUT
    if buffer.bits >= 16:
        return layouts.TCGEN05_LAYOUT
    return layouts.row_per_lane_layout(packing_of(buffer))


class PaddedTmem(Storage):
    def __init__(
        self,
        kernel: Kernel,
        allocator: Allocator,
        buffer: Buffer,
        shape: Sequence[int],
        collective: bool,
    ) -> None:
        super().__init__(buffer)
        require_allocated_here(buffer)
        require_sole_owner(kernel, buffer)
        for access in buffer.accesses:
            if access.op.name not in (LOAD_TMEM, STORE_TMEM, TCGEN05_MMA):
                raise Declined(
                    f"{buffer} is an operand of {access.op.name}, which cannot be padded"
                )
            if access.view.extents[0].size != used_size(buffer, 0):
                raise Declined(f"JAX cannot slice {buffer} by rows")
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
