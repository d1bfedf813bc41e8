"""JAX multiplies the unsigned operands of an MMA as if they were signed.

A `uint8` of 200 then counts as -56, and a `uint4` of 9 as -7. `wgmma` and `tcgen05_mma` do this
under both semantics, and `mma` under Warpgroup semantics. The result is right only if no element
has its top bit set.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import signs
from mosaic_passes.core.capture_record import UNSIGNED_OPERANDS
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMA, MMAS
from mosaic_passes.ir.ops import INLINE_PTX, element_bits, position, ptx_of
from mosaic_passes.rules.rule import JAX, Finding, Rule

_OPERANDS = {(True, True): "operands", (True, False): "LHS", (False, True): "RHS"}


def _candidates(kernel: Kernel) -> list[ir.Operation]:
    """A statement of a Lane kernel is many instructions, and its first stands for them all."""
    statements: dict[Position, ir.Operation] = {}
    for op in kernel.ops(INLINE_PTX):
        if UNSIGNED_OPERANDS in op.attributes:
            statements.setdefault(position(op), op)
    return [*kernel.ops(*MMAS), *statements.values()]


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    operands = _OPERANDS.get(signs.unsigned_operands(op))
    if not operands or signs.is_mended(op):
        return None
    if op.name == INLINE_PTX:
        name, bits = "wgmma" if "wgmma" in ptx_of(op) else "tcgen05_mma", 8
    else:
        name, bits = op.name.removeprefix("mosaic_gpu."), element_bits(op.operands[1].type)
    return Finding(
        f"{name} takes its uint{bits} {operands} for int{bits}, so values from {2 ** (bits - 1)} "
        "up count as negative",
        hint=f"use int{bits} if the values fit"
        + (", or use LoweringSemantics.Lane" if op.name == MMA else ""),
    )


RULE = Rule(
    "mma-unsigned",
    candidates=_candidates,
    check=_check,
    help="use signed operands if the values fit",
    note=f"this is a fault of {JAX}; the hardware multiplies unsigned integers",
    fix="multiply them as unsigned",
    doc=__doc__,
    follows=("op-not-on-target", "mma-types"),
)
