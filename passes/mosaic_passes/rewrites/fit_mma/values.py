"""Gives values in registers their padded shape, and masks them where the padding would matter."""

import functools
import math
from collections.abc import Callable, Iterable

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.buffers import VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.layouts import TiledLayout, Transforms
from mosaic_passes.analysis.ops import (
    attribute_value,
    element_bits,
    format_shape,
    is_smem,
    producer,
)
from mosaic_passes.analysis.registers import IOTA, LAYOUT_CAST
from mosaic_passes.analysis.views import Extent
from mosaic_passes.rewrites import copies, emit
from mosaic_passes.rewrites.allocator import Allocator
from mosaic_passes.rewrites.fit_mma import masks, ties
from mosaic_passes.rewrites.fit_mma.arrangement import Arrangement
from mosaic_passes.rewrites.fit_mma.axes import Padding
from mosaic_passes.rewrites.fit_mma.masked import MaskedTransfer
from mosaic_passes.rewrites.fit_mma.register_layouts import RegisterLayouts, default_layout
from mosaic_passes.rewrites.fit_mma.ties import Ties, transferred
from mosaic_passes.rewrites.pad_transfers.small_values import drop_optimized
from mosaic_passes.rewrites.rewrite import Declined, require_unentangled
from mosaic_passes.rewrites.staging import Staging
from mosaic_passes.state import PassState
from mosaic_passes.targets import SWIZZLE_ROWS, SWIZZLES

# They turn zero into zero.
_KEEP_ZERO = {
    LAYOUT_CAST,
    *(
        f"arith.{name}"
        for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp")
    ),
}


class PaddedValues:
    """Creating it only plans."""

    def __init__(
        self,
        kernel: Kernel,
        allocator: Allocator,
        state: PassState,
        found: Ties,
        paddings: dict[ir.Value, list[Padding]],
        layouts: RegisterLayouts,
    ) -> None:
        """`paddings` has every vector that changes."""
        self._kernel, self._allocator, self._state = kernel, allocator, state
        self._paddings, self._layouts = paddings, layouts
        self._steps: list[Callable[[], None]] = []
        self._transforms: dict[Buffer, Transforms] = {}
        transfers = [op for op in found.ops if op.name in (VECTOR_LOAD, VECTOR_STORE)]
        self._masked = [
            op
            for op in transfers
            if transferred(op)[0] in paddings
            and kernel.buffer(transferred(op)[1]) not in found.operands
        ]
        self._zero_padded = {op.result for op in self._masked if op.name == VECTOR_LOAD}
        self._last_steps = [self._plan_transfer(op) for op in self._masked]
        for op in found.ops:
            if any(value in paddings for value in (*op.operands, *op.results)):
                self._plan(op)

    def need_zeros(self, op: ir.Operation, operand: int, dim: int) -> None:
        """Plans that an operand of `op` is zero in the padding of one dimension."""
        source = value = op.operands[operand]
        while (maker := producer(source)) is not None and maker.name in _KEEP_ZERO:
            source = maker.operands[0]
        if source not in self._zero_padded:
            self._plan_fill(op, operand, value, [dim], 0)

    def retype(self) -> None:
        for value, paddings in self._paddings.items():
            value.set_type(ir.VectorType.get([p.padded for p in paddings], value.type.element_type))
        for step in self._steps:
            step()

    def finish(self) -> None:
        """Replaces ops, so it comes once nothing else needs them."""
        for buffer in self._transforms:
            for access in buffer.accesses:
                if buffer.transforms is None and access.op not in self._masked:
                    drop_optimized(access.op)
        for step in self._last_steps:
            step()

    def _plan(self, op: ir.Operation) -> None:
        if op.name == "arith.constant":
            if not op.attributes["value"].is_splat:
                raise Declined("a constant with differing elements would need padding")
            self._steps.append(functools.partial(_resize_constant, op))
        elif op.name == ties.SLICE:
            self._steps.append(functools.partial(_resize_slice, op))
        elif op.name == LAYOUT_CAST:
            shape = [padding.padded for padding in self._paddings[op.result]]
            layout = self._layouts.of(op.result, shape) if len(shape) > 1 else None
            self._last_steps.append(functools.partial(_recast, op, layout))
        elif op.name == IOTA:
            padding = self._paddings[op.result][op.attributes["dimension"].value]
            if padding.interleave:
                self._last_steps.append(functools.partial(masks.renumber, op, padding))
        elif op.name in masks.DIVISIONS:
            self._plan_fill(op, 1, op.operands[1], range(op.result.type.rank), 1)
        elif op.name in (ties.MULTI_REDUCTION, ties.REDUCTION):
            dims = op.attributes["reduction_dims"] if op.name == ties.MULTI_REDUCTION else [0]
            self._plan_fill(op, 0, op.operands[0], dims, masks.neutral_element(op))
        elif ties.is_flattened_to_reduce(op):
            [use] = op.result.uses
            neutral = masks.neutral_element(use.owner.operation)
            self._plan_fill(op, 0, op.operands[0], range(op.operands[0].type.rank), neutral)
            self._steps.append(functools.partial(_resize_flattened, op))

    def _plan_fill(
        self, op: ir.Operation, operand: int, value: ir.Value, dims: Iterable[int], filler: float
    ) -> None:
        paddings = self._paddings.get(value)
        padded = {
            d: paddings[d] for d in dims if paddings and paddings[d].padded > paddings[d].size
        }

        def fill() -> None:
            with ir.InsertionPoint(op), op.location:
                op.operands[operand] = masks.filled(op.operands[operand], padded, filler)

        if padded:
            self._steps.append(fill)

    def _plan_transfer(self, op: ir.Operation) -> Callable[[], None]:
        value, memref = transferred(op)
        paddings, buffer = self._paddings[value], self._kernel.buffer(memref)
        shape, what = (
            [p.padded for p in paddings],
            f"a padded {format_shape(value.type.shape)} value",
        )
        if element_bits(value.type) < 8:
            raise Declined(f"{what} is loaded or stored, and has no byte for each element")
        if "atomic_type" in op.attributes or attribute_value(op, "multimem"):
            raise Declined(f"{what} is stored atomically, or to several GPUs")
        if memref.type.memory_space is not None and not is_smem(memref.type):
            raise Declined(f"{what} is loaded from another block")
        layout, staging = self._layouts.of(value, shape), None
        if layout is None:
            # It passes through SMEM, where any layout can meet any other.
            staging = Staging(self._allocator, self._state, shape, value.type.element_type)
        if (layout := layout or default_layout(shape)) is None:
            raise Declined(f"{what} is loaded or stored, and fits no register layout")
        transforms = self._transforms_of(buffer) if is_smem(memref.type) else Transforms()
        transfer = MaskedTransfer(buffer, memref, transforms, paddings, layout)
        return functools.partial(self._replace_transfer, op, transfer, layout, staging)

    def _transforms_of(self, buffer: Buffer) -> Transforms:
        """The author's. Otherwise a swizzle, for fewer bank conflicts, where all accesses take it."""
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

    def _replace_transfer(
        self,
        op: ir.Operation,
        transfer: MaskedTransfer,
        layout: TiledLayout,
        staging: Staging | None,
    ) -> None:
        with ir.InsertionPoint(op), op.location:
            if op.name == VECTOR_LOAD:
                value = transfer.load()
                if staging:
                    staging.write(value, tile := staging.view(Transforms()))
                    value = mosaic_gpu.vector_load(tile, optimized=False)
                op.result.replace_all_uses_with(value)
            else:
                value = op.operands[0]
                if staging:
                    staging.write(value, tile := staging.view(Transforms()))
                    value = staging.read(tile, value.type.shape, layout)
                # The barriers that JAX would have put around the store.
                is_fenced = self._state.auto_barriers is not False
                if is_fenced:
                    emit.warpgroup_barrier()
                transfer.store(emit.layout_cast(value, layout))
                if is_fenced:
                    emit.warpgroup_barrier()
        op.erase()


def _resize_constant(op: ir.Operation) -> None:
    element = op.attributes["value"].get_splat_value()
    op.attributes["value"] = ir.DenseElementsAttr.get_splat(op.result.type, element)


def _resize_slice(op: ir.Operation) -> None:
    sizes = op.result.type.shape[: len(op.attributes["sizes"])]
    op.attributes["sizes"] = ir.ArrayAttr.get(
        [ir.IntegerAttr.get(emit.integer(64), n) for n in sizes]
    )


def _resize_flattened(op: ir.Operation) -> None:
    source = op.operands[0].type
    op.result.set_type(ir.VectorType.get([math.prod(source.shape)], source.element_type))


def _recast(op: ir.Operation, layout: TiledLayout | None) -> None:
    """Without a layout, inference derives one from the values around it."""
    if layout:
        op.attributes["new_layout"] = layout.to_attribute()
    else:
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
