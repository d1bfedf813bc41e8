"""An allocation of TMEM in which each warpgroup has the same buffers, in columns of its own.

The buffers are slices of the running warpgroup's share, so rewrites see each of them once.
"""

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import SHARE, Buffer, own_part, tmem_copies
from mosaic_passes.ir.ops import owner
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index


def share(allocation: ir.Value, number: ir.Value, columns: int) -> ir.Value:
    start = (Index(number) * columns).value
    view = emit.subview(allocation, [0, start], [allocation.type.shape[0], columns])
    owner(view).attributes[SHARE] = ir.UnitAttr.get()
    return view


def resize(whole: Buffer, columns: int) -> None:
    """Gives the allocation so many columns, or else each of its shares."""
    [allocation], old = whole.roots, whole.roots[0].type
    part, shape = own_part(allocation), [old.shape[0], columns * tmem_copies(allocation)]
    old_columns = part.type.shape[1]
    grown = ir.MemRefType.get(shape, old.element_type, memory_space=old.memory_space)
    for value in whole.views:
        value.set_type(grown)
    if part != allocation:
        with ir.InsertionPoint(op := owner(part)), op.location:
            op.operands[1] = (Index(op.operands[1]) // old_columns * columns).value
        op.attributes["static_sizes"] = ir.DenseI64ArrayAttr.get([shape[0], columns])
        part.set_type(emit.strided_like(old, [shape[0], columns], [shape[1], 1], None))
