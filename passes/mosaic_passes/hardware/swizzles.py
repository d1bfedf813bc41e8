"""Which swizzles JAX can lower an MMA operand with."""

from mosaic_passes.hardware.product import LHS, RHS, Product
from mosaic_passes.hardware.targets import SWIZZLES, TCGEN05_K_IGNORES_SWIZZLE


def _splits_n(product: Product) -> bool:
    """A 64-row accumulator keeps each half of N in lanes of its own."""
    return product.is_tcgen05 and product.m == 64 and not (product.collective or product.sparse)


def swizzle_obstacle(product: Product, number: int, swizzle: int) -> str | None:
    """Why operand `number` cannot have `swizzle`, if it cannot."""
    operand = product.operand(number)
    elements = operand.elements_in(swizzle)
    if operand.row_bytes % swizzle:
        return f"its rows of {operand.row_bytes} bytes are no multiple of {swizzle}"

    lhs_in_smem = product.lhs.space == "smem"
    # JAX steps through K one swizzle span at a time. An LHS outside SMEM takes the RHS's step.
    k = product.lhs.shape[1] if number == LHS or not lhs_in_smem else product.k
    if k % elements and not (product.is_tcgen05 and TCGEN05_K_IGNORES_SWIZZLE):
        return f"K={k} is no multiple of the {elements} elements that the swizzle spans"
    if number == LHS:
        return None

    if not product.is_tcgen05:
        if swizzle == 32 and not lhs_in_smem and operand.element.startswith("i"):
            return "an 8-bit integer LHS in registers needs at least 64"
    elif product.sparse:
        if swizzle == 32 and operand.transposed:
            return "a sparse MMA reads 64 bytes of a K-major RHS at a time"
    elif _splits_n(product):
        half = product.n // 2
        if elements > half or (not operand.transposed and half % elements):
            return f"M=64 splits N into halves of {half}, and the swizzle spans {elements} elements"
    return None


def usable_swizzles(product: Product, number: int) -> list[int]:
    return [swizzle for swizzle in SWIZZLES if not swizzle_obstacle(product, number, swizzle)]


def must_match(product: Product) -> bool:
    """Whether both operands need the same swizzle."""
    return not product.is_tcgen05 and product.smem_operands == [LHS, RHS]


def likely_swizzle(product: Product, number: int) -> int | None:
    """The pinned swizzle, or else the widest that fits the rows, which inference tries first."""
    operands = [product.operand(n) for n in ((LHS, RHS) if must_match(product) else (number,))]
    if pinned := next((operand.swizzle for operand in operands if operand.swizzle), None):
        return pinned
    fitting = [s for s in SWIZZLES if all(operand.row_bytes % s == 0 for operand in operands)]
    if number == RHS and _splits_n(product):
        fitting = [s for s in fitting if product.rhs.elements_in(s) <= product.n // 2]
    return max(fitting, default=None)


def swizzles_will_do(product: Product) -> bool:
    """Whether the operands need no change of transforms."""
    likely = {number: likely_swizzle(product, number) for number in product.smem_operands}
    return all(s and not swizzle_obstacle(product, number, s) for number, s in likely.items())
