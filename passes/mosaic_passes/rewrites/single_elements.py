"""Has a load or a store that starts off its registers' alignment move single elements."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred
from mosaic_passes.ir.buffers import VECTOR_LOAD, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import attribute_value, is_smem, position
from mosaic_passes.ir.vectors import transferred
from mosaic_passes.rewrites.common import atomics, emit
from mosaic_passes.rewrites.common.batches import plan_each
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    Outcome,
    Rewrite,
    WithPeers,
    joined,
    require_unentangled,
)
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.values.masked import MaskedTransfer
from mosaic_passes.rules.ir_reader import atomic_of
from mosaic_passes.rules.memory import vector_alignment


class _Planned(NamedTuple):
    op: ir.Operation
    layout: TiledLayout
    transfer: MaskedTransfer
    # The buffer, if the new code holds it to no swizzle.
    unswizzled: Buffer | None


@WithPeers
def _move_singly(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    planned = plan_each((op, *peers), functools.partial(_plan, kernel))
    for buffer in {each.unswizzled for each in planned}:
        for access in buffer.accesses if buffer else ():
            emit.drop_optimized(access.op)
    return joined([(position(each.op), _apply(each)) for each in planned])


def _plan(kernel: Kernel, op: ir.Operation) -> _Planned:
    value, memref = transferred(op)
    buffer = kernel.buffer(memref)
    [layout, *others] = map(TiledLayout.from_attribute, inferred.layouts_of(kernel, op))
    atomic = atomics.instruction_for(op) if op.name != VECTOR_LOAD else None
    is_elsewhere = memref.type.memory_space is not None and not is_smem(memref.type)
    is_special = attribute_value(op, "multimem") or bool(atomic_of(op)) != bool(atomic)
    if (
        others
        or not layout
        or not layout.tiles_shape(value.type.shape)
        or is_elsewhere
        or is_special
    ):
        raise Declined("only JAX's own op can make this access")
    if is_open := is_smem(memref.type) and not buffer.pins:
        require_unentangled(kernel, buffer)
    paddings = [Padding(size, size) for size in value.type.shape]
    transfer = MaskedTransfer(kernel, memref, buffer.transforms or Transforms(), paddings, layout)
    return _Planned(op, layout, transfer, buffer if is_open else None)


def _apply(planned: _Planned) -> Outcome:
    op, layout, transfer, _ = planned
    with ir.InsertionPoint(op), op.location:
        if op.name == VECTOR_LOAD:
            emit.replace(op, transfer.load())
            return Outcome("had the load move only as many elements at once as are aligned")
        with emit.between_barriers():
            transfer.store(emit.layout_cast(op.operands[0], layout), atomics.instruction_for(op))
    op.erase()
    return Outcome("had the store move only as many elements at once as are aligned")


REWRITE = Rewrite("mosaic-mend-copies", vector_alignment.RULE, _move_singly, erases_others=True)
