"""Foresees the tiles that an operand will have, where those suit neither its MMA nor its copies."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.analysis.tiling import widest_tiles
from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common import copies, tiles
from mosaic_passes.rewrites.fit.groups import sharing_a_swizzle
from mosaic_passes.rules.copies import tma_alignment, tma_ignored_start
from mosaic_passes.rules.ir_reader import product_of
from mosaic_passes.rules.mma import operand_swizzle, size_k, size_m, size_n, sparse_m
from mosaic_passes.rules.rule import Finding

STATED_FAULTS = (size_m.RULE, sparse_m.RULE, size_n.RULE, size_k.RULE, operand_swizzle.RULE)


def has_stated_fault(op: ir.Operation, kernel: Kernel) -> bool:
    return any(rule.check(op, kernel) for rule in STATED_FAULTS)


def _inferred_too_wide(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or not (product := product_of(mma, kernel)):
        return None
    if has_stated_fault(op, kernel):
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
        # It looks at the views and at the starts of the copies, and not at their arrays.
        widest = widest_tiles(partner) or Transforms()
        if partner.pins or (widest.swizzle or 0) < swizzle or widest.tiling[0] != SWIZZLE_ROWS:
            return False
        for access in partner.accesses:
            mma = Mma.of(access.op)
            if mma and (swizzles.likely_swizzle(mma.product, access.operand) or 0) < swizzle:
                return False
    return True


def _not_in_whole_tiles(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or not product_of(mma, kernel):
        return None
    buffers = (kernel.buffer(mma.operand(number)) for number in mma.smem_operands)
    why = next(filter(None, (why_untileable(buffer, kernel) for buffer in buffers)), None)
    return Finding(why) if why and not has_stated_fault(op, kernel) else None


@derived
def why_untileable(buffer: Buffer, kernel: Kernel) -> str | None:
    """JAX is sure to refuse such an operand."""
    if not buffer.is_traced:
        return None
    widest, stated = widest_tiles(buffer), buffer.transforms
    if not widest or widest.tiling[0] != SWIZZLE_ROWS:
        return f"a view or a copy of {buffer} is not known to consist of whole tiles"
    if stated and not stated.swizzle:
        return None
    if stated and (stated.swizzle or 0) > (widest.swizzle or 0):
        return f"a view or a copy of {buffer} is not known to consist of its {stated}"
    chosen = Transforms.for_mma(_swizzle_of(buffer, kernel), buffer.bits)
    for copy in filter(copies.is_copy, buffer.accesses):
        if not tiles.divide_array(buffer, copy, chosen):
            return f"{buffer} has {chosen}, and those do not divide the array that it copies"
        if finding := tma_ignored_start.RULE.check(copy.op, kernel):
            return finding.message
    return None


def _swizzle_of(buffer: Buffer, kernel: Kernel) -> int:
    """The one that is stated, or else the widest that it and its partners allow."""
    partners, options = sharing_a_swizzle(kernel, buffer)[0], []
    for partner in partners:
        if partner.transforms and partner.transforms.swizzle:
            return partner.transforms.swizzle
        options.append((widest_tiles(partner) or Transforms()).swizzle)
        uses = ((Mma.of(access.op), access.operand) for access in partner.accesses)
        options += (swizzles.likely_swizzle(mma.product, number) for mma, number in uses if mma)
    return min(option or min(SWIZZLES) for option in options)


FORESEEN = (
    dataclasses.replace(operand_swizzle.RULE, check=_inferred_too_wide),
    dataclasses.replace(
        tma_alignment.RULE,
        candidates=operand_swizzle.RULE.candidates,
        check=_not_in_whole_tiles,
        follows=(),
    ),
)
