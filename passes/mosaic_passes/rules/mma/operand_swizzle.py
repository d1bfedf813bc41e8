"""An SMEM operand of `wgmma` or `tcgen05_mma` needs a swizzle that fits its shape.

JAX wants tiles of 8 rows by one swizzle span, and one swizzle for both operands of a wgmma.
The ISA's matrix descriptors can also describe an unswizzled operand. Left to itself, JAX picks
the widest swizzle that fits the rows, which can be too wide for K; pin a narrower one then.
From JAX 0.12.2 on, that cannot happen to `tcgen05_mma`.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.product import LHS, OPERAND_NAMES, Matrix, Product
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA, WGMMA, Mma
from mosaic_passes.ir.ops import element_bits
from mosaic_passes.rules.descriptions import ChosenSwizzles
from mosaic_passes.rules.ir_reader import product_of
from mosaic_passes.rules.mma import products
from mosaic_passes.rules.rule import JAX_LIMIT, Condition, Finding, Rule


def _narrow_rows(operand: Matrix) -> str | None:
    if operand.row_bytes % SWIZZLES[0] == 0:
        return None
    return f"has rows of {operand.row_bytes} bytes, which no swizzle divides"


def _operand_fault(mma: Mma, number: int, kernel: Kernel) -> str | None:
    operand, product = mma.operand(number), product_of(mma, kernel) or mma.product
    if fault := _narrow_rows(product.operand(number)):
        return fault
    buffer = kernel.buffer(operand)
    for pinned in buffer.pinned:
        if not pinned.swizzle:
            return f"has {pinned}"
        needed = Transforms.for_mma(pinned.swizzle, element_bits(operand.type))
        # A reshape changes the tiling on the way to the operand.
        if buffer.is_traced and pinned != needed:
            return f"has {pinned}, where JAX needs {needed}"
        # If no swizzle suits the shape, the shape is at fault.
        obstacle = swizzles.swizzle_obstacle(product, number, pinned.swizzle)
        if obstacle and swizzles.usable_swizzles(product, number):
            return f"has the {pinned.swizzle}-byte swizzle, and {obstacle}"
    return None


def _partner_fault(mma: Mma, product: Product, kernel: Kernel) -> str | None:
    pinned = {n: kernel.buffer(mma.operand(n)).transforms for n in mma.smem_operands}
    for number, partner in (tuple(pinned), tuple(reversed(pinned))):
        transforms, partners = pinned[number], pinned[partner]
        if not transforms or not transforms.swizzle:
            continue
        start = f"the {OPERAND_NAMES[number]} has the {transforms.swizzle}-byte swizzle"
        name = OPERAND_NAMES[partner]
        if partners and partners.swizzle != transforms.swizzle:
            return f"{start}, which does not match the {name}'s {partners.swizzle}-byte one"
        obstacle = swizzles.swizzle_obstacle(product, partner, transforms.swizzle)
        if obstacle and swizzles.usable_swizzles(product, partner):
            return f"{start} and the {name} must match it, though {obstacle}"
    return None


def _check_shape(product: Product) -> Finding | None:
    """Finds an operand that no swizzle suits, though M, N and K are legal."""
    for number in product.smem_operands:
        if swizzles.usable_swizzles(product, number):
            continue
        operand, name = product.operand(number), OPERAND_NAMES[number]
        fault = _narrow_rows(operand)
        is_narrow = fault is not None
        if not is_narrow:
            widest = max(s for s in SWIZZLES if operand.row_bytes % s == 0)
            obstacles = (swizzles.swizzle_obstacle(product, number, s) for s in (32, widest))
            fault = f"fits no swizzle: {'; '.join(dict.fromkeys(filter(None, obstacles)))}"
        sizes = [
            f"{dimension.upper()}={size}"
            for dimension in ("m" if number == LHS else "n", "k")
            for size in products.sizes_that_compile(product, dimension)
        ]
        ways_out = [f"pad the rows to a multiple of {SWIZZLES[0]} bytes"] * is_narrow
        ways_out += [f"use {' or '.join(sizes)}"] * bool(sizes)
        return Finding(
            f"{product.instruction} needs swizzled operands, but the {name} {fault}",
            hint=": ".join(ways_out) or "give N and K multiples of 128 bytes",
        )
    return None


def check_choice(product: Product, chosen: dict[int, int]) -> Finding | None:
    """Explains why JAX cannot lower the swizzles that it has `chosen` for the operands."""
    for number, swizzle in chosen.items():
        obstacle = swizzles.swizzle_obstacle(product, number, swizzle)
        usable = swizzles.usable_swizzles(product, number)
        if not obstacle or not usable:
            continue
        name = OPERAND_NAMES[number]
        return Finding(
            f"{product.instruction} needs a swizzle that fits, but the {name} has the "
            f"{swizzle}-byte swizzle, and {obstacle}",
            hint=products.transforms_that_fit(product, [number]),
            limit=JAX_LIMIT,
        )
    return None


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or not (product := product_of(mma, kernel)):
        return None
    buffers = {number: kernel.buffer(mma.operand(number)) for number in mma.smem_operands}
    if finding := _check_shape(product):
        return finding.about(*buffers.values())
    faults = {n: fault for n in mma.smem_operands if (fault := _operand_fault(mma, n, kernel))}
    text = ", and ".join(f"the {OPERAND_NAMES[n]} {fault}" for n, fault in faults.items())
    if not text and swizzles.must_match(product):
        text = _partner_fault(mma, product, kernel) or ""
    if not text:
        return None
    at_fault = list(faults or buffers)
    pins = (pinned for number in at_fault for pinned in buffers[number].pinned)
    is_swizzled = all(pinned.swizzle for pinned in pins)
    needs = "transforms that suit each operand" if is_swizzled else "swizzled operands"
    return Finding(
        f"{product.instruction} needs {needs}, but {text}",
        buffers=tuple(buffers[number] for number in at_fault),
        limit=JAX_LIMIT if is_swizzled else None,
        hint=products.transforms_that_fit(product, at_fault),
    )


RULE = Rule(
    "mma-operand-swizzle",
    candidates=lambda kernel: kernel.ops(TCGEN05_MMA, WGMMA),
    conditions=(
        Condition(Product, _check_shape),
        Condition(ChosenSwizzles, lambda chosen: check_choice(*chosen)),
    ),
    check=_check,
    help=(
        "give each operand TilingTransform((8, swizzle // itemsize)) and "
        "SwizzleTransform(swizzle), with a swizzle of 32, 64 or 128"
    ),
    note=f"{JAX_LIMIT}; the hardware also takes unswizzled operands",
    fix="re-swizzle it",
    doc=__doc__,
    follows=("op-not-on-target", "mma-types", "mma-m", "mma-n", "mma-k", "mma-operand-order"),
)
