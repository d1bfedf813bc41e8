"""An SMEM operand of `wgmma` or `tcgen05_mma` needs a swizzle that fits its shape.

JAX wants tiles of 8 rows by one swizzle span, and one swizzle for both operands of a wgmma.
The ISA's matrix descriptors can also describe an unswizzled operand.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import swizzles
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.mma import OPERAND_NAMES, TCGEN05_MMA, WGMMA, Mma
from mosaic_passes.analysis.ops import element_bits
from mosaic_passes.rules import mma_shape_mismatch
from mosaic_passes.rules.rule import Finding, Rule
from mosaic_passes.targets import SWIZZLES


def _is_too_narrow(operand: ir.MemRefType) -> bool:
    return swizzles.row_bytes(operand) % SWIZZLES[0] != 0


def operand_fault(mma: Mma, number: int, kernel: Kernel) -> str | None:
    operand = mma.operand(number)
    if _is_too_narrow(operand.type):
        return f"has rows of {swizzles.row_bytes(operand.type)} bytes, which no swizzle divides"
    buffer = kernel.buffer(operand)
    for pin in buffer.pins:
        pinned = pin.transforms
        if not pinned.swizzle:
            return f"has {pinned}"
        needed = Transforms.for_mma(pinned.swizzle, element_bits(operand.type))
        # A reshape changes the tiling on the way to the operand.
        if buffer.is_traced and pinned != needed:
            return f"has {pinned}, where JAX needs {needed}"
        # If no swizzle suits the shape, the shape is at fault.
        obstacle = swizzles.swizzle_obstacle(mma, number, pinned.swizzle)
        if obstacle and swizzles.usable_swizzles(mma, number):
            return f"has the {pinned.swizzle}-byte swizzle, but {obstacle}"
    return None


def _partner_fault(mma: Mma, kernel: Kernel) -> str | None:
    pinned = {n: kernel.buffer(mma.operand(n)).transforms for n in mma.smem_operands}
    for number, partner in (tuple(pinned), tuple(reversed(pinned))):
        transforms, partners = pinned[number], pinned[partner]
        if not transforms or not transforms.swizzle:
            continue
        start = f"the {OPERAND_NAMES[number]} has the {transforms.swizzle}-byte swizzle"
        name = OPERAND_NAMES[partner]
        if partners and partners.swizzle != transforms.swizzle:
            return f"{start} and the {name} the {partners.swizzle}-byte one, but they must match"
        obstacle = swizzles.swizzle_obstacle(mma, partner, transforms.swizzle)
        if obstacle and swizzles.usable_swizzles(mma, partner):
            return f"{start} and the {name} must match it, but {obstacle}"
    return None


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not mma or mma_shape_mismatch.check_shapes(mma.shapes):
        return None
    faults = [
        f"the {OPERAND_NAMES[number]} {fault}"
        for number in mma.smem_operands
        if (fault := operand_fault(mma, number, kernel))
    ]
    if not faults and swizzles.must_match(mma) and (fault := _partner_fault(mma, kernel)):
        faults = [fault]
    if not faults:
        return None
    message = f"{mma.shapes.instruction} needs swizzled operands, but {', and '.join(faults)}"
    if any(_is_too_narrow(mma.operand(number).type) for number in mma.smem_operands):
        return Finding(message, f"pad the rows to a multiple of {SWIZZLES[0]} bytes")
    return Finding(message)


RULE = Rule(
    "mma-operand-swizzle",
    candidates=lambda kernel: kernel.ops(TCGEN05_MMA, WGMMA),
    check=_check,
    help=(
        "give each operand TilingTransform((8, swizzle // itemsize)) and "
        "SwizzleTransform(swizzle), with a swizzle of 32, 64 or 128"
    ),
    note="this is a limit of JAX 0.12.1; the hardware also takes unswizzled operands",
    fix="re-swizzle it",
    doc=__doc__,
)
