"""An LHS in TMEM must be packed, and an accumulator must not be.

The tensor cores read an LHS with as many elements in each 32-bit cell as fit, and write one
element of the accumulator to each cell, whatever its type.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware.memory_limits import TMEM_CELL_BITS
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, OPERAND_NAMES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not (mma := Mma.of(op)):
        return None
    for number, needed in ((ACCUMULATOR, 1), (LHS, TMEM_CELL_BITS // mma.product.lhs.bits)):
        operand, name = mma.operand(number), OPERAND_NAMES[number]
        if not is_tmem(operand.type):
            continue
        buffer = kernel.buffer(operand)
        if (layout := buffer.tmem_layout) and layout.vector_length != needed:
            return Finding(
                f"tcgen05_mma needs {needed} of the {name}'s elements in each TMEM cell, but "
                f"{buffer} has {layout.vector_length}",
                help=f"allocate the {name} with packed={needed > 1}",
                buffers=(buffer,),
            )
    return None


RULE = Rule(
    "mma-tmem-packing",
    candidates=lambda kernel: kernel.ops(TCGEN05_MMA),
    check=_check,
    help="allocate the LHS with packed=True, and the accumulator with packed=False",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    follows=("op-not-on-target", "mma-types"),
)
