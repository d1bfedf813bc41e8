"""The `mosaic-own-scratch` pass: each warpgroup reduces across its warps in SMEM of its own."""

from jaxlib.mlir import ir

from mosaic_passes.analysis.reductions import scratch_bytes
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.reduction_scratch import give_each_warpgroup_scratch
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.memory.reduction_scratch import RULE, users_of_scratch


def _separate(op: ir.Operation, kernel: Kernel) -> Outcome:
    users, allocator = list(users_of_scratch(kernel).items()), Allocator(kernel)
    size = max(scratch_bytes(reduction) for reduction, _ in users)
    numbers = sorted({number for _, warpgroups in users for number in warpgroups})
    blocks = {number: allocator.reserve(size) for number in numbers}
    allocator.require_fit()
    cost = allocator.commit()
    for reduction, (first, *others) in users:
        blocks[first].place(reduction)
        give_each_warpgroup_scratch(reduction, {number: blocks[number] for number in others})
    return Outcome("gave each warpgroup its own scratch memory for reductions", cost)


REWRITE = Rewrite("mosaic-own-scratch", RULE, _separate, erases_others=True)
