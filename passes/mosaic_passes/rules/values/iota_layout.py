"""JAX numbers an iota wrongly if its layout holds adjacent rows in one register.

JAX takes the elements of a register to follow one another along the last dimension. In the RHS of
`mma`, and in `WGMMA_TRANSPOSED` and `TCGEN05_TRANSPOSED`, they follow one another down a column. An
iota along the rows then gives them all the first one's number, and one along the columns counts up.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred
from mosaic_passes.core.capture_record import KEEP_INDEX
from mosaic_passes.ir.buffers import CUSTOM_PRIMITIVE, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import MMA
from mosaic_passes.ir.ops import array_attribute, format_shape, integer_attribute, is_transposed
from mosaic_passes.ir.vectors import IOTA, LAYOUT_CAST, TRANSPOSE, transferred
from mosaic_passes.rules.rule import JAX, Finding, Rule


def column_dim(layout: ir.Attribute) -> int | None:
    """The dimension along which a register lies, counted from the end. None if it is the last."""
    if not (tiled := TiledLayout.from_attribute(layout)):
        return None
    dim, _, length = tiled.tiled_dims(tiled.tiles[0])[tiled.vector_dim]
    return dim - len(tiled.tiles[0]) if length > 1 and dim < len(tiled.tiles[0]) - 1 else None


@derived
def _may_have_columns(kernel: Kernel) -> bool:
    """Inference picks such a layout only for these reasons, and is slow to ask."""
    stated = {op.attributes["new_layout"] for op in kernel.ops(LAYOUT_CAST)}
    for op in kernel.ops(CUSTOM_PRIMITIVE):
        stated.update(array_attribute(op, "in_layouts"), array_attribute(op, "out_layouts"))
    views = (transferred(op)[1] for op in kernel.ops(VECTOR_LOAD, VECTOR_STORE))
    return bool(
        kernel.ops(MMA, TRANSPOSE)
        or any(map(column_dim, stated))
        or any(is_transposed(view.type) for view in views)
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    shape = op.result.type.shape
    if KEEP_INDEX in op.attributes or len(shape) < 2 or not _may_have_columns(kernel):
        return None
    along = integer_attribute(op, "dimension") - len(shape)
    dims = filter(None, map(column_dim, inferred.layouts_of(kernel, op)))
    if not any(along in (dim, -1) for dim in dims):
        return None
    effect = "counts up along a column" if along == -1 else "gives adjacent rows the same number"
    return Finding(
        f"the {format_shape(shape)} iota has a layout with adjacent rows in one register, "
        f"in which JAX {effect}"
    )


RULE = Rule(
    "iota-layout",
    candidates=lambda kernel: kernel.ops(IOTA),
    check=_check,
    help="make the iota of one dimension, and broadcast it with lax.broadcast_in_dim",
    note=f"this is a fault of {JAX}",
    fix="number its elements rightly",
    doc=__doc__,
)
