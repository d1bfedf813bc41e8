"""The layouts that the hardware, or an `inline_mgpu`, sets for an op's values."""

import itertools

from jaxlib.mlir import ir

from mosaic_passes.analysis.inferred import jax_can_transfer
from mosaic_passes.hardware.targets import ASYNC_STORE_REGISTER_BITS, TMEM_LANES
from mosaic_passes.ir import buffers, layouts
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import MMA, WGMMA
from mosaic_passes.ir.ops import array_attribute, attribute_value, element_bits
from mosaic_passes.ir.vectors import is_vector, transferred
from mosaic_passes.rewrites.layouts.spreads import best_deal
from mosaic_passes.rules.async_store.transfer_size import tiled_layout_fault

# One that is not tiled, which only an `inline_mgpu` can ask for, stays an attribute.
Layout = TiledLayout | ir.Attribute
_GATHERS = (*buffers.TMA_COPIES, "mosaic_gpu.async_prefetch")


def of_operands(
    op: ir.Operation, kernel: Kernel, present: TiledLayout | None = None
) -> dict[int, Layout]:
    """By number. An op that has a choice takes the `present` layout if it can."""
    numbers = [number for number, value in enumerate(op.operands) if is_vector(value)]
    if op.name == buffers.CUSTOM_PRIMITIVE:
        return dict(zip(numbers, _stated(op, "in_layouts"), strict=True))
    if op.name in (MMA, WGMMA):
        return dict(zip(numbers, _of_mma(op), strict=False))
    if op.name == buffers.STORE_TMEM:
        return {0: _of_tmem(op, kernel, present)}
    if op.name == buffers.ASYNC_STORE_SMEM:
        return {0: _of_remote_store(op, kernel, present)}
    if op.name in _GATHERS:
        # The widest that fits. With none, threads are to make the copy, and take any layout.
        options = itertools.product(numbers, reversed(layouts.GATHER_LAYOUTS))
        return {n: each for n, each in options if each.tiles_shape(op.operands[n].type.shape)}
    return {}


def of_results(
    op: ir.Operation, kernel: Kernel, wished: TiledLayout | None = None
) -> dict[ir.Value, Layout]:
    """An op that has a choice gives the `wished` layout if it can."""
    if op.name == buffers.CUSTOM_PRIMITIVE:
        return dict(zip(filter(is_vector, op.results), _stated(op, "out_layouts"), strict=True))
    if op.name in (MMA, WGMMA):
        return {op.result: _of_mma(op)[0]}
    if op.name == buffers.LOAD_TMEM:
        layout = _of_tmem(op, kernel, wished)
        return dict(zip(op.results, (layout, layout.without(1)), strict=False))
    return {}


def _stated(op: ir.Operation, name: str) -> list[Layout]:
    return [TiledLayout.from_attribute(each) or each for each in array_attribute(op, name)]


def _of_mma(op: ir.Operation) -> tuple[TiledLayout, ...]:
    bits = element_bits(op.operands[1].type)
    if op.name == MMA:
        return layouts.mma_layouts(bits, *op.result.type.shape)
    return layouts.WGMMA_LAYOUT, layouts.WGMMA_8_BIT_LAYOUT if bits == 8 else layouts.WGMMA_LAYOUT


def _of_tmem(op: ir.Operation, kernel: Kernel, wished: TiledLayout | None) -> TiledLayout:
    view = transferred(op)[1]
    buffer, (rows, columns) = kernel.buffer(view), view.type.shape
    collective = any(attribute_value(each, "collective") for each in kernel.ops(buffers.TMEM_ALLOC))
    stored = buffer.tmem_layout or layouts.tmem_layout(
        min(rows, TMEM_LANES), columns, 1, collective
    )
    packing, options = stored.vector_length, []
    if buffer.bits >= 16 and stored == layouts.row_per_lane_layout(packing):
        options = [layouts.TCGEN05_LAYOUT, layouts.row_per_lane_layout(2)]
    elif buffer.bits >= 16 and rows < TMEM_LANES:
        is_paired = len(stored.warp_dims) == 2
        options = [layouts.paired_halves_layout(columns) if is_paired else layouts.WGMMA_LAYOUT]
    if packing * buffer.bits == 32:
        options.append(stored)
    options = [each for each in options if each.tiles_shape(view.type.shape)]
    return wished if wished and wished in options else next(iter(options), stored)


def _of_remote_store(op: ir.Operation, kernel: Kernel, present: TiledLayout | None) -> TiledLayout:
    """JAX can make this store only if the layout's tiles and those of the destination nest."""
    value, view = transferred(op)
    bits, shape = element_bits(value.type), value.type.shape
    length = max(min(ASYNC_STORE_REGISTER_BITS) // bits, 1)
    words = best_deal([*shape[:-1], max(shape[-1] // length, 1)], 1, length * bits)
    dealt = words._replace(vector_length=length).spread.layout(shape) or layouts.WGMMA_LAYOUT
    options = [present] if present and not tiled_layout_fault(present, bits) else []
    options.append(dealt)
    if (transforms := kernel.buffer(view).transforms) and transforms.tiling:
        for layout in (*options, layouts.WGMMA_LAYOUT):
            is_legal = layout.tiles_shape(shape) and not tiled_layout_fault(layout, bits)
            if is_legal and jax_can_transfer(view.type, transforms, layout, optimized=False):
                return layout
    return options[0]
