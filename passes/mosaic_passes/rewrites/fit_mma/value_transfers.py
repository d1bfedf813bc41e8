"""Replaces the loads and stores of padded values, where the memory keeps the author's shape."""

import functools
from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.driver.state import PassState
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import VECTOR_LOAD, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import attribute_value, element_bits, format_shape, is_smem
from mosaic_passes.ir.views import Extent
from mosaic_passes.rewrites.common import copies, emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined, require_unentangled
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit_mma.arrangement import Arrangement
from mosaic_passes.rewrites.fit_mma.axes import Padding
from mosaic_passes.rewrites.fit_mma.epilogues import Epilogue
from mosaic_passes.rewrites.fit_mma.masked import MaskedTransfer, atomic_instruction
from mosaic_passes.rewrites.fit_mma.register_layouts import RegisterLayouts, default_layout
from mosaic_passes.rewrites.fit_mma.vector_ops import transferred
from mosaic_passes.rewrites.pad_transfers.small_values import drop_optimized


class ValueTransfers:
    """Creating it only plans."""

    def __init__(
        self,
        kernel: Kernel,
        allocator: Allocator,
        state: PassState,
        ops: list[ir.Operation],
        paddings: dict[ir.Value, list[Padding]],
        layouts: RegisterLayouts,
    ) -> None:
        self._kernel, self._allocator, self._state = kernel, allocator, state
        self._masked, self._paddings, self._layouts = ops, paddings, layouts
        self._transforms: dict[Buffer, Transforms] = {}
        # For each loaded value: the dimensions whose padding is zero.
        self.zeroed: dict[ir.Value, list[int]] = {}
        # Stores come first: an `Epilogue` cannot see through a masked load.
        in_order = sorted(ops, key=lambda op: op.name == VECTOR_LOAD)
        self._steps = [self._plan_transfer(op) for op in in_order]

    def apply(self) -> None:
        for buffer in self._transforms:
            for access in buffer.accesses:
                if buffer.transforms is None and access.op not in self._masked:
                    drop_optimized(access.op)
        for step in self._steps:
            step()

    def _plan_transfer(self, op: ir.Operation) -> Callable[[], None]:
        value, memref = transferred(op)
        paddings, buffer = self._paddings[value], self._kernel.buffer(memref)
        shape = [padding.padded for padding in paddings]
        what = f"a padded {format_shape(value.type.shape)} value"
        if attribute_value(op, "multimem"):
            raise Declined(f"{what} is stored to several GPUs")
        if memref.type.memory_space is not None and not is_smem(memref.type):
            raise Declined(f"{what} is loaded from another block")
        layout, staging = self._layouts.of(value, shape), None
        if layout is None:
            # It passes through SMEM, where any layout can meet any other.
            staging = Staging(self._allocator, self._state, shape, value.type.element_type)
        if (layout := layout or default_layout(shape)) is None:
            raise Declined(f"{what} is loaded or stored, and fits no register layout")
        transforms = self._transforms_of(buffer) if is_smem(memref.type) else Transforms()
        transfer = MaskedTransfer(self._kernel, memref, transforms, paddings, layout)
        if element_bits(value.type) < 8 and (staging or not transfer.moves_whole_bytes):
            raise Declined(f"{what} is loaded or stored, and may share bytes with its padding")
        if op.name == VECTOR_LOAD:
            self.zeroed[value] = transfer.zeroed_dims
            return functools.partial(_replace_load, op, transfer, staging)
        atomic = atomic_instruction(op)
        return functools.partial(self._replace_store, op, transfer, layout, staging, atomic)

    def _transforms_of(self, buffer: Buffer) -> Transforms:
        """The author's. Otherwise a swizzle, for fewer bank conflicts, if all accesses take it."""
        if buffer not in self._transforms:
            if buffer.transforms is None:
                require_unentangled(self._kernel, buffer)
            elif buffer.transforms.tiling and not buffer.is_traced:
                raise Declined(f"{buffer} is tiled, and is used through a reshaped or strided view")
            options = (Arrangement(swizzle, False) for swizzle in reversed(SWIZZLES))
            usable = (a.transforms(buffer) for a in options if self._can_tile(buffer, a))
            self._transforms[buffer] = buffer.transforms or next(usable, Transforms())
        return self._transforms[buffer]

    def _can_tile(self, buffer: Buffer, arrangement: Arrangement) -> bool:
        tile = SWIZZLE_ROWS, arrangement.width(buffer)
        return (
            buffer.is_traced
            and bool(buffer.slices)
            and buffer.offset % (SWIZZLE_ROWS * arrangement.swizzle) == 0
            and all(
                view.dims[-2:] == (buffer.type.rank - 2, buffer.type.rank - 1)
                and all(map(Extent.is_aligned, view.extents[-2:], tile))
                for view in buffer.views.values()
            )
            and all(
                arrangement.copies_whole_tiles(buffer, access)
                if copies.is_copy(access)
                else access.op in self._masked
                for access in buffer.accesses
            )
        )

    def _replace_store(
        self,
        op: ir.Operation,
        transfer: MaskedTransfer,
        layout: TiledLayout,
        staging: Staging | None,
        atomic: str | None,
    ) -> None:
        epilogue = Epilogue(op)
        in_parts = epilogue.has_parts and not staging and layout.tiles_shape(epilogue.part_shape)
        with ir.InsertionPoint(op), op.location:
            value = staging.convert(op.operands[0], layout) if staging else op.operands[0]
            # Also without automatic barriers: an element may now pass from one thread to another.
            emit.warpgroup_barrier()
            if in_parts:
                for row, part in epilogue.parts():
                    rows = transfer.of_rows(row, part.type.shape[0])
                    rows.store(emit.layout_cast(part, layout), atomic)
            else:
                transfer.store(emit.layout_cast(value, layout), atomic)
            emit.warpgroup_barrier()
        if in_parts:
            epilogue.erase()
        else:
            op.erase()


def _replace_load(op: ir.Operation, transfer: MaskedTransfer, staging: Staging | None) -> None:
    with ir.InsertionPoint(op), op.location:
        value = transfer.load()
        if staging:
            staging.write(value, tile := staging.view(Transforms()))
            value = mosaic_gpu.vector_load(tile, optimized=False)
    op.result.replace_all_uses_with(value)
    op.erase()
