"""The metadata of a sparse `tcgen05_mma` holds a 2-bit index for each stored element of the LHS.

So it has the LHS's shape. 4-bit elements are kept or dropped in pairs, which halves its columns.
"""

from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.product import Product
from mosaic_passes.hardware.targets import SPARSE_MMA_M
from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Condition, Finding, Rule


def check(product: Product) -> Finding | None:
    metadata = product.metadata
    if not metadata or product.m != SPARSE_MMA_M or not products.has_usable_operands(product):
        return None
    shape = product.m, mma_limits.metadata_columns(product)
    if (metadata.shape, metadata.element) == (shape, "i2"):
        return None
    return Finding(
        f"{product} with K={product.k} needs {format_shape(shape)} i2 metadata, but it is "
        f"{format_shape(metadata.shape)} {metadata.element}",
        help=f"use metadata of {format_shape(shape)} and jnp.uint2",
    )


RULE = Rule(
    "mma-sparse-metadata",
    conditions=(Condition(Product, check, ("a_sparse_metadata",)),),
    help="give the metadata one 2-bit index for each stored element",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    follows=("op-not-on-target", "mma-k"),
    checked_natively=True,
)
