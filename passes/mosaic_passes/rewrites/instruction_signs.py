"""Gives an instruction that JAX has emitted the signs of the op that it was emitted for.

The signed and the unsigned form of each take the same registers and the same memory, so all the
rest of JAX's lowering serves both.
"""

import re

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.analysis import signs
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.ops import ptx_of

# The types of A and B follow that of the accumulator.
_OPERAND_TYPES = re.compile(r"(mma(?:_async)?\.\S*?\.s32)\.[su]([48])\.[su]([48])\b")
_COMPARISON = re.compile(r"(red\.\S*\.(?:min|max))\.[su]32\b")
_TCGEN05_MMA = re.compile(r"tcgen05\.mma\S*\.kind::i8 .* \$(\d+), \$\d+;")
# In the instruction descriptor of a tcgen05.mma, these are set for a signed A and a signed B.
_SIGNED_BITS = (1 << 7, 1 << 10)


def is_integer_mma(instruction: ir.Operation) -> bool:
    ptx = ptx_of(instruction)
    return bool(_OPERAND_TYPES.search(ptx) or _TCGEN05_MMA.search(ptx))


def correct(instruction: ir.Operation, marked: ir.Operation) -> bool:
    """Returns whether `instruction`, an `llvm.inline_asm`, is one that has a sign."""
    ptx, unsigned = ptx_of(instruction), signs.unsigned_operands(marked)
    if found := _TCGEN05_MMA.search(ptx):
        cleared = sum(bit for bit, clears in zip(_SIGNED_BITS, unsigned, strict=True) if clears)
        descriptor = instruction.operands[int(found[1])]
        with ir.InsertionPoint(instruction), instruction.location:
            mask = constant(descriptor.type, ~cleared)
            instruction.operands[int(found[1])] = arith.andi(descriptor, mask)
        return True
    if any(unsigned):
        a, b = ("u" if is_unsigned else "s" for is_unsigned in unsigned)
        ptx, count = _OPERAND_TYPES.subn(rf"\1.{a}\2.{b}\3", ptx)
    else:
        ptx, count = _COMPARISON.subn(r"\1.s32" if signs.is_signed(marked) else r"\1.u32", ptx)
    instruction.attributes["asm_string"] = ir.StringAttr.get(ptx)
    return count > 0
