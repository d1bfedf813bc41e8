"""Reductions of padded values that JAX cannot lower rightly as they stand."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf, vector

from mosaic_passes.analysis.layouts import Replicated, TiledLayout
from mosaic_passes.rewrites import emit
from mosaic_passes.rewrites.allocator import Block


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


def crosses_warps(reduction: ir.Operation, layout: TiledLayout, shape: list[int]) -> bool:
    dims, reduced = layout.tiled_dims(shape), list(reduction.attributes["reduction_dims"])
    return any(dims[d][0] in reduced for d in layout.warp_dims if not isinstance(d, Replicated))


def give_each_warpgroup_scratch(reduction: ir.Operation, blocks: list[Block]) -> None:
    """Warps exchange their results in SMEM, at one offset for all warpgroups, which then race.

    The first warpgroup keeps that offset, and each later one takes one of `blocks`.
    """
    with reduction.location:
        for number, block in enumerate(blocks, 1):
            with ir.InsertionPoint(reduction):
                index, equal = emit.warpgroup_index(), arith.CmpIPredicate.eq
                is_mine = arith.cmpi(equal, index, emit.i32(number))
                branch = scf.IfOp(is_mine, [reduction.result.type], has_else=True)
            reduction.result.replace_all_uses_with(branch.result)
            with ir.InsertionPoint(branch.then_block):
                own = reduction.clone().operation
                own.attributes["offset"] = ir.IntegerAttr.get(
                    own.attributes["offset"].type, block.offset
                )
                scf.yield_([own.result])
            with ir.InsertionPoint(branch.else_block):
                end = scf.YieldOp([reduction.result])
            reduction.move_before(end.operation)
