"""Foresees a swizzle that layout inference will choose, and that is too wide for its MMA."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.hardware import swizzles
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common import tiles
from mosaic_passes.rewrites.fit.groups import sharing_a_swizzle
from mosaic_passes.rules.ir_reader import product_of
from mosaic_passes.rules.mma import operand_swizzle, size_k, size_m, size_n, sparse_m
from mosaic_passes.rules.rule import Finding

STATED_FAULTS = (size_m.RULE, sparse_m.RULE, size_n.RULE, size_k.RULE, operand_swizzle.RULE)


def _inferred_too_wide(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or not (product := product_of(mma, kernel)):
        return None
    if any(rule.check(op, kernel) for rule in STATED_FAULTS):
        return None
    for number in mma.smem_operands:
        swizzle = swizzles.likely_swizzle(product, number)
        finding = swizzle and operand_swizzle.check_choice(product, {number: swizzle})
        if swizzle and finding and _is_sure(kernel, kernel.buffer(mma.operand(number)), swizzle):
            return finding
    return None


@derived
def _is_sure(kernel: Kernel, buffer: Buffer, swizzle: int) -> bool:
    """Whether layout inference has no reason to give `buffer` a narrower swizzle than this."""
    for partner in sharing_a_swizzle(kernel, buffer)[0]:
        if partner.pins or not partner.is_traced or tiles.obstacle(partner, swizzle):
            return False
        for access in partner.accesses:
            mma = Mma.of(access.op)
            if mma and swizzles.likely_swizzle(mma.product, access.operand) != swizzle:
                return False
    return True


FORESEEN = dataclasses.replace(operand_swizzle.RULE, check=_inferred_too_wide)
