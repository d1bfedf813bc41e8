"""The `mosaic-own-scratch` pass: each warpgroup reduces across its warps in SMEM of its own.

The offset of that memory is a constant of the op, so each warpgroup gets its own copy of the op.
"""

from collections.abc import Mapping

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from mosaic_passes.analysis.reductions import scratch_bytes
from mosaic_passes.driver.state import PassState
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator, Block
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.memory.reduction_scratch import RULE, users_of_scratch


def give_each_warpgroup_scratch(reduction: ir.Operation, blocks: Mapping[int, Block]) -> None:
    """`blocks` are by warpgroup. One that has none keeps the reduction's offset."""
    with reduction.location:
        for number, block in blocks.items():
            with ir.InsertionPoint(reduction):
                index, equal = emit.warpgroup_index(), arith.CmpIPredicate.eq
                is_mine = arith.cmpi(equal, index, emit.i32(number))
                branch = scf.IfOp(is_mine, [reduction.result.type], has_else=True)
            reduction.result.replace_all_uses_with(branch.result)
            with ir.InsertionPoint(branch.then_block):
                own = reduction.clone().operation
                _move_scratch(own, block)
                scf.yield_([own.result])
            with ir.InsertionPoint(branch.else_block):
                end = scf.YieldOp([reduction.result])
            reduction.move_before(end.operation)


def _separate(op: ir.Operation, kernel: Kernel, state: PassState) -> Outcome:
    users, allocator = list(users_of_scratch(kernel).items()), Allocator(kernel)
    size = max(scratch_bytes(reduction) for reduction, _ in users)
    numbers = sorted({number for _, warpgroups in users for number in warpgroups})
    blocks = {number: allocator.reserve(size) for number in numbers}
    allocator.require_fit()
    cost = allocator.commit()
    for reduction, (first, *others) in users:
        _move_scratch(reduction, blocks[first])
        give_each_warpgroup_scratch(reduction, {number: blocks[number] for number in others})
    return Outcome("gave each warpgroup its own scratch memory for reductions", cost)


def _move_scratch(reduction: ir.Operation, block: Block) -> None:
    offset = reduction.attributes["offset"]
    reduction.attributes["offset"] = ir.IntegerAttr.get(offset.type, block.offset)


REWRITE = Rewrite("mosaic-own-scratch", RULE, _separate, erases_others=True)
