"""`atomic_min` and `atomic_max` compare signed integers as unsigned.

Under Warpgroup semantics JAX loses the sign, and emits `red` with `.u32`. Every negative value
then counts as greater than every other. The result is right only if all values have one sign.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import signs
from mosaic_passes.ir.buffers import VECTOR_STORE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import element_bits
from mosaic_passes.rules.async_store import signed_comparison
from mosaic_passes.rules.ir_reader import atomic_of
from mosaic_passes.rules.rule import Finding, Rule


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not signs.is_signed(op) or element_bits(op.operands[0].type) != 32:
        return None
    return signed_comparison.check_comparison(op, f"atomic_{atomic_of(op)}")


RULE = Rule(
    "atomic-signed",
    candidates=lambda kernel: kernel.ops(VECTOR_STORE),
    check=_check,
    help=signed_comparison.RULE.help,
    note=signed_comparison.RULE.note,
    fix=signed_comparison.RULE.fix,
    doc=__doc__,
)
