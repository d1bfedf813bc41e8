"""The scales of a block-scaled `tcgen05_mma` must suit its operands' type and shape.

| Operands | Scales | Elements of K for each scale |
|---|---|---|
| f8E4M3FN, f8E5M2 | f8E8M0FNU | 32 |
| f4E2M1FN | f8E8M0FNU | 16 or 32 |
| f4E2M1FN | f8E4M3FN | 16, or on sm_107a also 32 |
| f4E2M1FN | f8E5M3FNU, on sm_107a only | 16 or 32 |

A sparse MMA doubles the block, and needs its LHS in SMEM. Both scales have one column for each
block. The LHS's have 128 rows, and the RHS's a multiple of 128 that covers N.
"""

from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.mma_limits import SCALE_ROWS, SCALES_PER_COLUMN
from mosaic_passes.hardware.product import Product
from mosaic_passes.ir.ops import format_shape, round_up
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule


def _check_types(product: Product) -> Finding | None:
    lhs, rhs = (scale.element for scale in product.scales)
    allowed = mma_limits.scale_types(product)
    if lhs == rhs and lhs in allowed:
        return None
    choice = next((element for element in (lhs, rhs) if element in allowed), next(iter(allowed)))
    return Finding(
        f"{product} of {product.lhs.element} needs both scales to be {' or both '.join(allowed)}, "
        f"but they are {lhs} and {rhs}",
        help=f"use {choice} scales",
    )


def _check_shapes(product: Product) -> Finding | None:
    (lhs_rows, columns), (rhs_rows, rhs_columns) = (scale.shape for scale in product.scales)
    blocks = mma_limits.scale_blocks(product)
    right_columns = columns == rhs_columns and any(columns * b == product.k for b in blocks)
    right_rows = lhs_rows == SCALE_ROWS and rhs_rows % SCALE_ROWS == 0 and rhs_rows >= product.n
    if right_columns and right_rows:
        return None
    whole = [b for b in blocks if product.k % (SCALES_PER_COLUMN * b) == 0] or blocks
    needed = min((product.k // block for block in whole), key=lambda count: abs(count - columns))
    shapes = f"{SCALE_ROWS}x{needed} and {round_up(product.n, SCALE_ROWS)}x{needed}"
    return Finding(
        f"{product} with N={product.n} and K={product.k} needs one {product.scales[0].element} "
        f"scale for {' or '.join(map(str, blocks))} elements, in rows padded to {SCALE_ROWS}, but "
        f"the scales are {' and '.join(format_shape(scale.shape) for scale in product.scales)}",
        help=f"use scales of {shapes}",
    )


def check(product: Product) -> Finding | None:
    are_matrices = [len(scale.shape) for scale in product.scales] == [2, 2]
    if not are_matrices or not products.has_usable_operands(product):
        return None
    if product.lhs.space == "tmem" and (product.sparse or not mma_limits.SCALES_LHS_IN_TMEM):
        return Finding(
            f"{product} needs the LHS in SMEM, but it is in TMEM",
            help="keep the LHS in SMEM",
            limit=JAX_LIMIT,
        )
    return _check_types(product) or _check_shapes(product)


RULE = Rule(
    "mma-scales",
    conditions=(Condition(Product, check, ("a_scale", "b_scale")),),
    help="give the scales the type and the shape that the operands need",
    note=HARDWARE_LIMIT,
    fix="pad them",
    doc=__doc__,
    follows=("op-not-on-target", "mma-m", "mma-n", "mma-k", "sparse-mma-m"),
    checked_natively=True,
)
