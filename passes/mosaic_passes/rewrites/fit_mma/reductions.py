"""Reductions of padded values that JAX cannot lower rightly as they stand."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_passes.rewrites.common import emit


def reduce_rows_first(flatten: ir.Operation, neutral: float) -> None:
    """JAX reduces a matrix to a scalar by flattening it, which no tiled layout allows."""
    [use], matrix = flatten.result.uses, flatten.operands[0]
    reduction = use.owner.operation
    column = ir.VectorType.get(matrix.type.shape[:1], matrix.type.element_type)
    with ir.InsertionPoint(reduction), reduction.location:
        kind, start = reduction.attributes["kind"], emit.splat(column, neutral)
        rows = vector.MultiDimReductionOp(kind, matrix, start, [1])
    for name in ("offset", "scratch_size"):
        if name in reduction.attributes:
            rows.attributes[name] = reduction.attributes[name]
    reduction.operands[0] = rows.result
    flatten.erase()
