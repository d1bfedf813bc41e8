"""An MMA's K, the dimension that it sums over, must fill whole instructions.

One instruction reads 32 bytes of each row of the LHS, so K is a multiple of 16 for 16-bit types
and of 32 for 8-bit ones. A sparse MMA doubles that, and JAX wants at least 64. A block-scaled
one needs a multiple of four scale blocks. Padding of K must be zero in both operands.
"""

from mosaic_passes.hardware.product import Product
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import Condition, Finding, Rule


def check(product: Product) -> Finding | None:
    if not products.has_usable_operands(product):
        return None
    return products.check_size(product, "k")


RULE = Rule(
    "mma-k",
    conditions=(Condition(Product, check, ("a", "b", "a_scale", "b_scale", "a_sparse_metadata")),),
    help="pad both operands with zeros to the next legal K",
    fix="pad it",
    doc=__doc__,
    follows=("op-not-on-target",),
)
