"""Which swizzles JAX can lower an MMA operand with."""

from jaxlib.mlir import ir

from mosaic_passes.analysis.mma import LHS, RHS, Mma
from mosaic_passes.analysis.ops import element_bits, is_transposed
from mosaic_passes.targets import SWIZZLES


def row_bytes(operand: ir.MemRefType) -> int:
    """The length of the operand's contiguous dimension."""
    return operand.shape[0 if is_transposed(operand) else 1] * element_bits(operand) // 8


def swizzle_obstacle(mma: Mma, number: int, swizzle: int) -> str | None:
    """Why operand `number` cannot have `swizzle`, if it cannot."""
    operand, shapes = mma.operand(number).type, mma.shapes
    elements = 8 * swizzle // element_bits(operand)
    if row_bytes(operand) % swizzle:
        return f"its rows of {row_bytes(operand)} bytes are no multiple of {swizzle}"

    lhs_in_smem = LHS in mma.smem_operands
    # JAX steps through K one swizzle span at a time. An LHS outside SMEM takes the RHS's step.
    k = shapes.lhs[1] if number == LHS or not lhs_in_smem else shapes.rhs[0]
    if k % elements:
        return f"K={k} is no multiple of the {elements} elements that the swizzle spans"
    if number == LHS:
        return None

    if not mma.is_tcgen05:
        if swizzle == 32 and not lhs_in_smem and isinstance(operand.element_type, ir.IntegerType):
            return "an 8-bit integer LHS in registers needs at least 64"
    elif shapes.sparse:
        if swizzle == 32 and is_transposed(operand):
            return "a sparse MMA reads 64 bytes of a K-major RHS at a time"
    elif shapes.accumulator[0] == 64 and not shapes.collective:
        half = shapes.rhs[1] // 2
        if elements > half or (not is_transposed(operand) and half % elements):
            return f"M=64 splits N into halves of {half}, and the swizzle spans {elements} elements"
    return None


def usable_swizzles(mma: Mma, number: int) -> list[int]:
    return [swizzle for swizzle in SWIZZLES if not swizzle_obstacle(mma, number, swizzle)]


def must_match(mma: Mma) -> bool:
    """Whether both operands need the same swizzle."""
    return not mma.is_tcgen05 and mma.smem_operands == [LHS, RHS]
