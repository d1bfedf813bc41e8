"""The `mosaic-keep-signs` pass: integers are multiplied and compared with the sign of their type.

The dialect has no way to state a sign, so an op gets a mark, on which mosaic-opt corrects the
instructions that JAX lowers it to. Those of a Lane kernel are there already, and change at once.
"""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signs
from mosaic_passes.core.capture_record import KEEP_SIGN, UNSIGNED_OPERANDS
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import INLINE_PTX, integer_attribute, position
from mosaic_passes.rewrites import instruction_signs
from mosaic_passes.rewrites.common.batches import one_by_one
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.async_store import signed_comparison
from mosaic_passes.rules.copies import tma_types
from mosaic_passes.rules.ir_reader import atomic_of
from mosaic_passes.rules.mma import unsigned_operands
from mosaic_passes.rules.rule import Finding
from mosaic_passes.rules.values import atomic_signed, tmem_load_unsigned


def _multiply_as_unsigned(op: ir.Operation, kernel: Kernel) -> Outcome:
    if op.name != INLINE_PTX:
        op.attributes[KEEP_SIGN] = ir.UnitAttr.get()
    else:
        for each in kernel.ops(INLINE_PTX):
            if UNSIGNED_OPERANDS in each.attributes and position(each) == position(op):
                instruction_signs.correct(each, marked=each)
                del each.attributes[UNSIGNED_OPERANDS]
    return Outcome("made the MMA take its unsigned operands as unsigned")


def _compare_as_signed(op: ir.Operation, kernel: Kernel) -> Outcome:
    op.attributes[KEEP_SIGN] = ir.UnitAttr.get()
    return Outcome(f"made the atomic {atomic_of(op)} compare its integers as signed")


def _reduce_as_unsigned(op: ir.Operation, kernel: Kernel) -> Outcome:
    unsigned = mosaic_gpu.TMEMLoadReduction[f"Abs{tmem_load_unsigned.reduction_of(op)}"]
    op.attributes["reduce"] = ir.IntegerAttr.get(op.attributes["reduce"].type, unsigned.value)
    return Outcome("made the TMEM load compare its integers as unsigned")


def _unstated_sign(op: ir.Operation, kernel: Kernel) -> Finding | None:
    """A TMA store's `min` or `max` of integers whose sign Pallas knew."""
    is_known = signs.is_signed(op) is not None and _reduction_of(op) in ("Min", "Max")
    return tma_types.RULE.check(op, kernel) if is_known else None


def _state_sign(op: ir.Operation, kernel: Kernel) -> Outcome:
    name = "US"[bool(signs.is_signed(op))] + _reduction_of(op).lower()
    number = mosaic_gpu.TMAReduction[name].value
    op.attributes["reduction_op"] = ir.IntegerAttr.get(op.attributes["reduction_op"].type, number)
    return Outcome(f"made the copy's reduction {name.lower()}, as the type of its integers says")


def _reduction_of(store: ir.Operation) -> str:
    return mosaic_gpu.TMAReduction(integer_attribute(store, "reduction_op")).name


REWRITES = tuple(
    Rewrite("mosaic-keep-signs", rule, one_by_one(apply))
    for rule, apply in (
        (unsigned_operands.RULE, _multiply_as_unsigned),
        (atomic_signed.RULE, _compare_as_signed),
        (signed_comparison.RULE, _compare_as_signed),
        (tmem_load_unsigned.RULE, _reduce_as_unsigned),
        (dataclasses.replace(tma_types.RULE, check=_unstated_sign), _state_sign),
    )
)
