"""A sparse `tcgen05_mma` must have 128 rows in each block.

Unless it is block-scaled, the ISA also allows 64 ("Matrix Shape" of tcgen05.mma.sp), but JAX does
not lower that.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware.mma_limits import m_limit
from mosaic_passes.hardware.product import Product
from mosaic_passes.hardware.targets import SPARSE_MMA_M
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import format_shape, is_tmem
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule


def check(product: Product) -> Finding | None:
    shape = product.accumulator.shape
    if not product.sparse or product.m == SPARSE_MMA_M:
        return None
    per_block = " in each block" if product.collective else ""
    message = (
        f"sparse tcgen05 MMA needs M={SPARSE_MMA_M}{per_block}, but the accumulator is "
        f"{format_shape(shape)}"
    )
    return Finding(
        message, limit=None if product.m in m_limit(product).hardware else HARDWARE_LIMIT
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not (finding := RULE.check_conditions(op, kernel)):
        return None
    accumulator, others = finding.buffers[:1], finding.buffers[1:]
    short = (b for b in others if is_tmem(b.type) and b.type.shape[0] < SPARSE_MMA_M)
    return finding.about(*accumulator, *short)


RULE: Rule = Rule(
    "sparse-mma-m",
    conditions=(Condition(Product, check, ("acc", "a", "a_sparse_metadata")),),
    check=_check,
    help=f"use a {SPARSE_MMA_M}-row tile",
    note=f"{JAX_LIMIT}; the hardware allows M=64",
    fix="pad it",
    doc=__doc__,
    follows=("op-not-on-target",),
    checked_natively=True,
)
