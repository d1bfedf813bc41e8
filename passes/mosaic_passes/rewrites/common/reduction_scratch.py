"""Moves the SMEM through which a reduction passes between warps."""

from collections.abc import Mapping

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Block


def give_each_warpgroup_scratch(reduction: ir.Operation, blocks: Mapping[int, Block]) -> None:
    """`blocks` are by warpgroup. One that has none keeps the reduction's offset.

    The offset is a constant of the op, so each warpgroup gets its own copy of the op.
    """
    with reduction.location:
        for number, block in blocks.items():
            with ir.InsertionPoint(reduction):
                index, equal = emit.warpgroup_index(), arith.CmpIPredicate.eq
                is_mine = arith.cmpi(equal, index, emit.i32(number))
                branch = emit.branch(is_mine, [reduction.result.type])
            reduction.result.replace_all_uses_with(branch.result)
            with ir.InsertionPoint(branch.then_block):
                own = reduction.clone().operation
                block.place(own)
                scf.yield_([own.result])
            with ir.InsertionPoint(branch.else_block):
                end = scf.YieldOp([reduction.result])
            reduction.move_before(end.operation)
