"""An MMA's N, the columns of its accumulator, must be one that the instruction has.

- `tcgen05_mma` takes multiples of 8 up to 256. Integer operands double the multiple, and so does
  M=64 on one block. A sparse one takes multiples of 16, and a collective one multiples of 32, or
  of 64 for integers. N=512 works for a dense, unscaled MMA on one block.
- `wgmma` takes multiples of 8 up to 256; for integers 8, 24 and multiples of 16.
- `mma` takes multiples of 8 if 64 divides M, of 16 if 32 does, and otherwise of 32.
"""

from mosaic_passes.hardware.product import Product
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import Condition, Finding, Rule


def check(product: Product) -> Finding | None:
    if not products.has_usable_operands(product):
        return None
    return products.check_size(product, "n")


RULE = Rule(
    "mma-n",
    conditions=(Condition(Product, check, ("acc", "b")),),
    help="pad the columns to the next legal N, or split them over several MMAs",
    fix="pad or split it",
    doc=__doc__,
    follows=("op-not-on-target",),
)
