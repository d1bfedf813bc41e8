"""A sparse `tcgen05_mma` must have 128 rows in each block.

Unless it is block-scaled, the ISA also allows 64 ("Matrix Shape" of tcgen05.mma.sp), but JAX does
not lower that.
"""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.hardware.mma_limits import m_limit
from mosaic_passes.hardware.product import Product
from mosaic_passes.hardware.targets import SPARSE_MMA_M, Target
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import format_shape, is_tmem
from mosaic_passes.rules.mma import shape_mismatch
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule


def check(product: Product, target: Target | None = None) -> Finding | None:
    shape = product.accumulator.shape
    if not product.sparse or product.m == SPARSE_MMA_M:
        return None
    per_block = " in each block" if product.collective else ""
    message = (
        f"sparse tcgen05 MMA needs M={SPARSE_MMA_M}{per_block}, but the accumulator is "
        f"{format_shape(shape)}"
    )
    if product.m in m_limit(product).hardware:
        return Finding(message)
    return Finding(message, limit=HARDWARE_LIMIT)


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or mma.metadata is None or shape_mismatch.check_shapes(mma.shapes):
        return None
    finding = check(mma.product)
    accumulator, *others = map(kernel.buffer, (op.operands[0], op.operands[1], mma.metadata))
    short = [b for b in others if is_tmem(b.type) and b.type.shape[0] < SPARSE_MMA_M]
    return finding and dataclasses.replace(finding, buffers=(accumulator, *short))


RULE = Rule(
    "sparse-mma-m",
    candidates=lambda kernel: kernel.ops(TCGEN05_MMA),
    check=_check,
    help=f"use a {SPARSE_MMA_M}-row tile",
    note=f"{JAX_LIMIT}; the hardware allows M=64",
    fix="pad it",
    doc=__doc__,
    follows=("op-not-on-target",),
    checked_natively=True,
)
