"""An `async_load_tmem` with `reduce="min"` or `"max"` compares unsigned integers as signed.

Under Warpgroup semantics, JAX before 0.12.2 emits `tcgen05.ld.red` with `.s32` for `uint32`. Every
value from 2^31 up then counts as less than every other.
"""

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signs
from mosaic_passes.ir.buffers import LOAD_TMEM
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value
from mosaic_passes.rules.rule import JAX, Finding, Rule


def reduction_of(op: ir.Operation) -> str | None:
    """Such as "Min". Of integers, "AbsMin" is the dialect's name for the unsigned minimum."""
    number = attribute_value(op, "reduce")
    return None if number is None else mosaic_gpu.TMEMLoadReduction(number).name


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if signs.is_signed(op) is not False or (reduction := reduction_of(op)) not in ("Min", "Max"):
        return None
    name = str(reduction).lower()
    return Finding(
        f'reduce="{name}" on uint32 compiles to {name}.s32, which takes values from 2^31 up for '
        "the least"
    )


RULE = Rule(
    "tmem-load-unsigned",
    candidates=lambda kernel: kernel.ops(LOAD_TMEM),
    check=_check,
    help="reduce the loaded values yourself, or use LoweringSemantics.Lane",
    note=f"this is a fault of {JAX}; the hardware has the unsigned comparison",
    fix="compare them as unsigned",
    doc=__doc__,
    follows=("op-not-on-target",),
)
