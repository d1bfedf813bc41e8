"""Turns a 64-row TMEM buffer into the top half of a 128-row one.

With 64 rows, each warp owns 16 of them, and the two halves of N lie side by side in the lanes.
With 128, warps 0 and 1 own all the author's rows and the buffer is twice as wide. No register
shuffle crosses warps, so loads and stores go through SMEM, a few columns at a time.
"""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.registers import register_group
from mosaic_passes.driver.state import PassState
from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir import dialect, layouts
from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, TMEM_ALLOC, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import producer, strides_of
from mosaic_passes.ir.views import SUBVIEW
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.pad_m.group import FULL, HALF

CHUNK_COLUMNS = (32, 16, 8)


class TmemPadding:
    def __init__(
        self, kernel: Kernel, allocator: Allocator, state: PassState, buffer: Buffer, chunk: int
    ) -> None:
        require_sole_owner(kernel, buffer)
        if any(view.value.type.shape[0] != HALF for view in buffer.views.values()):
            raise Declined(f"JAX cannot slice {buffer} by rows")
        self._buffer = buffer
        self._layout = layouts.row_per_lane_layout(packing_of(buffer))
        root = producer(buffer.roots[0])
        # A tmem_alloc of its own already spans all lanes, and a column for each of N.
        if not (root and root.name == TMEM_ALLOC):
            require_allocated_here(buffer)
            allocator.grow_tmem(buffer, buffer.type.shape[1] // self._layout.vector_length)
        self._transfers = [
            _StagedTransfer(allocator, state, buffer, access, chunk, self._layout)
            for access in buffer.accesses
            if access.op.name != TCGEN05_MMA
        ]

    def apply(self) -> None:
        make_full_height(self._buffer)
        for cast in self._buffer.layout_casts:
            cast.attributes["new_layout"] = self._layout.to_attribute()
        for transfer in self._transfers:
            transfer.apply()


def make_full_height(buffer: Buffer) -> None:
    """Makes every view of a TMEM buffer span all lanes."""
    for view in buffer.views.values():
        old, op = view.value.type, producer(view.value)
        offset = None if emit.static_offset(old) is None else view.extents[1].start
        view.value.set_type(emit.strided_like(old, (FULL, old.shape[1]), strides_of(old), offset))
        if op and op.name == SUBVIEW:
            for name, row in (("static_offsets", 0), ("static_sizes", FULL)):
                op.attributes[name] = ir.DenseI64ArrayAttr.get([row, op.attributes[name][1]])


def packing_of(buffer: Buffer) -> int:
    if buffer.tmem_layout:
        return buffer.tmem_layout.vector_length
    is_lhs = any(a.op.name == TCGEN05_MMA and a.operand == LHS for a in buffer.accesses)
    return 32 // buffer.bits if is_lhs else 1


class _StagedTransfer:
    """One load or store of the author's rows."""

    def __init__(
        self,
        allocator: Allocator,
        state: PassState,
        buffer: Buffer,
        access: Access,
        chunk: int,
        tmem_layout: TiledLayout,
    ) -> None:
        op = self._op = access.op
        if op.name not in (LOAD_TMEM, STORE_TMEM):
            raise Declined(f"{buffer} is an operand of {op.name}, which cannot be padded")
        if "reduce" in op.attributes:
            raise Declined(f"a load of {buffer} reduces as it loads")
        self._ref_operand = access.operand
        value = op.results[0] if op.name == LOAD_TMEM else op.operands[0]
        self._columns = value.type.shape[1]
        if self._columns % CHUNK_COLUMNS[-1]:
            raise Declined(
                f"an access of {self._columns} columns is no multiple of {CHUNK_COLUMNS[-1]}"
            )

        # Layouts are pinned on both sides, or inference searches for minutes.
        is_wide_type = buffer.bits >= 16
        self._full_layout = layouts.TCGEN05_LAYOUT if is_wide_type else tmem_layout
        own_layout = _whole_tile_layout(value) or (None if is_wide_type else buffer.tmem_layout)
        self._half_layout = own_layout or layouts.WGMMA_LAYOUT
        self._width = self._columns if own_layout else math.gcd(self._columns, chunk)

        row_bytes = self._width * buffer.bits // 8
        swizzle = max((s for s in SWIZZLES if row_bytes % s == 0), default=None)
        self._transforms = Transforms.for_mma(swizzle, buffer.bits) if swizzle else Transforms()
        self._optimized = bool(swizzle) and not own_layout
        self._staging = Staging(allocator, state, (FULL, self._width), value.type.element_type)

    def apply(self) -> None:
        op = self._op
        with ir.InsertionPoint(op), op.location:
            tile = self._staging.view(self._transforms)
            starts = range(0, self._columns, self._width)
            if op.name == LOAD_TMEM:
                chunks = [self._load(start, tile) for start in starts]
                op.results[0].replace_all_uses_with(dialect.concatenate(chunks, 1))
            else:
                value = emit.layout_cast(op.operands[0], self._half_layout)
                for start in starts:
                    self._store(value, start, tile)
        op.erase()

    def _tmem_chunk(self, start: int) -> ir.Value:
        return emit.subview(self._op.operands[self._ref_operand], (0, start), (FULL, self._width))

    def _load(self, start: int, tile: ir.Value) -> ir.Value:
        rows = emit.layout_cast(
            mosaic_gpu.async_load_tmem(self._tmem_chunk(start)), self._full_layout
        )
        emit.ptx("tcgen05.wait::ld.sync.aligned;", convergent=True)
        self._staging.write(rows, tile, optimized=self._optimized)
        shape = (HALF, self._width)
        return self._staging.read(tile, shape, self._half_layout, optimized=self._optimized)

    def _store(self, value: ir.Value, start: int, tile: ir.Value) -> None:
        if self._width != self._columns:
            shape = (HALF, self._width)
            chunk_type = ir.VectorType.get(shape, value.type.element_type)
            value = vector.extract_strided_slice(chunk_type, value, (0, start), shape, (1, 1))
        self._staging.write(value, tile, optimized=self._optimized)
        shape = (FULL, self._width)
        rows = self._staging.read(tile, shape, self._full_layout, optimized=self._optimized)
        mosaic_gpu.async_store_tmem(rows, self._tmem_chunk(start))


def _whole_tile_layout(value: ir.Value) -> TiledLayout | None:
    """A layout that the author gives `value` and that cannot be built from chunks."""
    group = register_group(value)
    for attribute in (*group.pinned, *group.requested):
        layout = TiledLayout.from_attribute(attribute)
        if layout and layout.tiles[0] == tuple(value.type.shape) != layouts.WGMMA_LAYOUT.tiles[0]:
            return layout
    return None
