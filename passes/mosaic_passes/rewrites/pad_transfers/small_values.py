"""Makes the loads and stores around a rewritten transfer compile too.

A value that JAX cannot send usually fits no default layout either, and no layout that it does
fit gives coalesced or conflict-free accesses. Neither a layout nor `optimized` affects results.
"""

import math

from jaxlib.mlir import ir

from mosaic_passes.analysis import registers
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import CUSTOM_PRIMITIVE, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms, element_per_thread_layout
from mosaic_passes.ir.ops import element_bits, enclosing, is_smem, uses
from mosaic_passes.ir.vectors import IOTA
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rules.async_store.transfer_size import tiled_layout_fault


def help_small_values(kernel: Kernel) -> int:
    """Returns how many loads and stores are no longer required to be optimized."""
    seen: set[ir.Operation] = set()
    relaxed = 0
    for op in kernel.ops(VECTOR_LOAD, VECTOR_STORE, IOTA):
        value = op.operands[0] if op.name == VECTOR_STORE else op.result
        if op in seen or not uses(value) or enclosing(op, CUSTOM_PRIMITIVE):
            continue
        group = registers.register_group(value)
        ends = list(dict.fromkeys([op, *group.ends]))
        layout = _missing_layout(kernel, value.type, ends) if group.is_free else None
        if layout:
            for end in ends:
                _pin(end, layout, kernel)
        if layout or _has_awkward_layout(group, value.type):
            relaxed += sum(map(emit.drop_optimized, ends))
        # Last, since an op's hash changes with its operands and attributes.
        seen.update(ends)
    return relaxed


def _missing_layout(
    kernel: Kernel, vector: ir.VectorType, ends: list[ir.Operation]
) -> TiledLayout | None:
    """A layout for a value to which inference has none to offer."""
    if vector.rank == 0 or registers.has_default_tiled_layout(vector):
        return None
    memrefs = (value for op in ends for value in op.operands if is_smem(value.type))
    pinned = [transforms for memref in memrefs for transforms in kernel.buffer(memref).pinned]
    # The strided layout deals out whole rounds of elements, to untransformed memory only.
    if math.prod(vector.shape) % WARPGROUP_THREADS == 0 and all(t == Transforms() for t in pinned):
        return None
    tile_widths = (transforms.tiling[-1] for transforms in pinned if transforms.tiling)
    return element_per_thread_layout(math.gcd(WARPGROUP_THREADS, vector.shape[-1], *tile_widths))


def _has_awkward_layout(group: registers.RegisterGroup, vector: ir.VectorType) -> bool:
    layouts = filter(None, map(TiledLayout.from_attribute, (*group.pinned, *group.requested)))
    return any(tiled_layout_fault(layout, element_bits(vector)) for layout in layouts)


def _pin(op: ir.Operation, layout: TiledLayout, kernel: Kernel) -> None:
    with op.location:
        if op.name in (VECTOR_LOAD, IOTA):
            emit.wrap_uses(op.result, lambda value: emit.layout_cast(value, layout))
        else:
            with ir.InsertionPoint(op):
                op.operands[0] = emit.layout_cast(op.operands[0], layout)
        # Threads that repeat an element must not overwrite it while one still has to read it.
        if op.name == VECTOR_STORE and layout.replication > 1:
            fence_store(op, kernel)
