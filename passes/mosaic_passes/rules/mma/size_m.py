"""An MMA's M, the rows of its accumulator and its LHS, must be one that the instruction has.

- `tcgen05_mma` takes 64 or 128 rows in each block. It takes only 128 with the LHS in TMEM, and
  when it is block-scaled on one block. `sparse-mma-m` covers the sparse one.
- `wgmma` takes multiples of 64.
- `mma` takes multiples of 16.
"""

from mosaic_passes.hardware.product import Product
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import Condition, Finding, Rule


def check(product: Product) -> Finding | None:
    if product.sparse:
        return None
    return products.check_size(product, "m")


RULE = Rule(
    "mma-m",
    conditions=(Condition(Product, check, ("acc", "a", "a_scale")),),
    help="pad the rows to the next legal M, or split them over several MMAs",
    fix="pad or split it",
    doc=__doc__,
    follows=("op-not-on-target",),
    checked_natively=True,
)
