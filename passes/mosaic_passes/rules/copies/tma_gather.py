"""A copy whose rows an array of indices chooses needs a target with TMEM, and a plain form.

TMA moves four rows at a time, of a matrix, and they must be multiples of 32 bytes. Such a copy
cannot reduce or be collective, and JAX ignores its predicate.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.hardware.memory_limits import MMA_RULES, TMA_SMEM_ALIGNMENT
from mosaic_passes.hardware.targets import Feature
from mosaic_passes.ir.buffers import ASYNC_LOAD, TMA_COPIES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, integers_attribute, operand_group
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule

_ROWS = 4


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not tma.uses_tma(op) or not any(map(is_vector, op.operands)):
        return None
    what = "a gather" if op.name == ASYNC_LOAD else "a scatter"
    if kernel.target and not kernel.target.has(Feature.TMA_GATHER):
        return Finding(
            f"{kernel.target.name} has no TMA instruction for {what}",
            help="copy the rows one by one, in a loop",
        )
    chosen = [is_vector(op.operands[n]) for n in operand_group(op, tma.INDEX_GROUPS[op.name])]
    lengths = integers_attribute(op, "slice_lengths")
    if chosen != [True, False] or tma.SQUEEZED in lengths:
        return Finding(
            f"{what} must choose rows of a matrix, and take a slice of its columns",
            help="reshape the array to two dimensions before the kernel",
        )
    # The rows of a tiled buffer are as long as a tile's.
    tiling = (tma.smem_buffer(op, kernel).transforms or Transforms()).tiling
    row_bytes = (tiling or lengths)[-1] * element_bits(tma.gmem_array(op).type) / 8
    if lengths[0] % _ROWS or _ROWS * row_bytes % TMA_SMEM_ALIGNMENT:
        return Finding(
            f"{what} moves rows of a multiple of {TMA_SMEM_ALIGNMENT // _ROWS} bytes, {_ROWS} at a "
            f"time, but this one has {lengths[0]} of {row_bytes:g} bytes"
        )
    extras = {
        "reduce": "reduction_op" in op.attributes,
        "be collective": bool(tma.collective_dims(op)),
        "have a predicate": getattr(op.opview, "predicate", None) is not None,
    }
    if extra := next((name for name, is_there in extras.items() if is_there), None):
        return Finding(f"{what} cannot {extra}", help="copy without that", limit=JAX_LIMIT)
    return None


RULE = Rule(
    "tma-gather",
    candidates=lambda kernel: kernel.ops(*TMA_COPIES),
    check=_check,
    help="round the number of rows and their length up",
    note=HARDWARE_LIMIT,
    fix="make the copy another way",
    doc=__doc__,
    follows=(*MMA_RULES, "copy-mismatch"),
)
