"""Widens the operands of an MMA to bytes, which hold their values exactly."""

import dataclasses
from collections.abc import Iterable

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.analysis import signs
from mosaic_passes.hardware.mma_limits import with_wider_operands
from mosaic_passes.hardware.product import LHS, OPERAND_NAMES, RHS
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMA, Mma
from mosaic_passes.rewrites.common.batches import one_by_one
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite, WithPeers
from mosaic_passes.rewrites.fit import relay
from mosaic_passes.rules.mma import element_types
from mosaic_passes.rules.rule import Finding


def _is_too_narrow(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    return (
        element_types.RULE.check(op, kernel) if mma and with_wider_operands(mma.product) else None
    )


@WithPeers
def _widen(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    alike = [each for each in peers if (each.name == MMA) == (op.name == MMA)]
    if op.name == MMA:
        return one_by_one(_widen_in_registers)(op, kernel, alike)
    return relay.relay(map(_by_a_relay, (op, *alike)), kernel)


def _by_a_relay(op: ir.Operation) -> relay.Request:
    product = Mma(op).product
    wider = with_wider_operands(product) or product
    number = LHS if product.lhs != wider.lhs else RHS
    byte = wider.operand(number).element
    why = f"JAX multiplies it only as {byte}"
    return relay.Request(Mma(op), number, why, f"store it as {byte}", ir.Type.parse(byte))


def _widen_in_registers(op: ir.Operation, kernel: Kernel) -> Outcome:
    product, changes = Mma(op).product, []
    wider = with_wider_operands(product) or product
    for number, is_unsigned in zip((LHS, RHS), signs.unsigned_operands(op), strict=True):
        old, new = product.operand(number), wider.operand(number)
        if old == new:
            continue
        extend = arith.extui if is_unsigned or old.bits == 1 else arith.extsi
        type_ = ir.VectorType.get(new.shape, ir.Type.parse(new.element))
        with ir.InsertionPoint(op):
            is_float = isinstance(type_.element_type, ir.FloatType)
            op.operands[number] = (arith.extf if is_float else extend)(type_, op.operands[number])
        changes.append(f"{OPERAND_NAMES[number]} from {old.element} to {new.element}")
    return Outcome(f"widened the mma's {' and its '.join(changes)}")


# A rule of its own, so that the other faults of types wait until the MMA is fitted.
_RULE = dataclasses.replace(element_types.RULE, check=_is_too_narrow)
REWRITE = Rewrite("mosaic-fit-mma", _RULE, _widen)
