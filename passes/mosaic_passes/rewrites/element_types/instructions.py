"""Puts an MMA that JAX has no instruction for into a `custom_primitive` that has it.

That comes last: the planner pads and splits the MMA as it does any other, and the rules check it.
"""

import functools
from collections.abc import Callable

from jaxlib.mlir import ir

from mosaic_passes.analysis.registers import RegisterGroups
from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.product import RHS, Product
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import MMA, WGMMA, Mma
from mosaic_passes.rewrites.common.replacements import Replacement, replace_all
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.element_types import mma_sync, rhs_loads, tcgen05, wgmma
from mosaic_passes.rewrites.element_types.operand_transforms import transforms_of
from mosaic_passes.rewrites.fit import groups
from mosaic_passes.rules import RULES
from mosaic_passes.rules.mma import element_types
from mosaic_passes.rules.mma.op_not_on_target import is_left_for_mma

RULES_ON_MMAS = [r for r in RULES if "mma" in r.name.split("-") and r.severity == "error"]


def _supply(first: ir.Operation, kernel: Kernel) -> Outcome:
    product = Mma(first).product
    if not mma_limits.can_be_supplied(product):
        raise Declined(_why_not(product))
    ready = [
        mma
        for mma in groups.sound_mmas(kernel)
        if element_types.RULE.check(mma.op, kernel)
        and not is_left_for_mma(mma.op, kernel)
        and not any(groups.faults_of(mma, kernel, RULES_ON_MMAS))
    ]
    if Mma(first) not in ready:
        raise Declined("the MMA has another fault")
    ready.sort(key=lambda mma: mma.op != first)
    registers = RegisterGroups()
    replacements = [_replacement(mma, kernel, registers) for mma in ready]
    _spare_rhs_loads(ready, registers)
    return replace_all(replacements)


def _spare_rhs_loads(mmas: list[Mma], registers: RegisterGroups) -> None:
    layouts: dict[ir.Value, TiledLayout] = {}
    for mma in mmas:
        if mma.op.name == MMA and mma.product.rhs.element == "f32":
            layout = mma_sync.layouts_for(mma, registers)[RHS]
            layouts |= dict.fromkeys(
                rhs_loads.loaded_in(mma.operand(RHS), layout, registers), layout
            )
    for loaded, layout in layouts.items():
        rhs_loads.load_in_twin(loaded, layout)


def _replacement(mma: Mma, kernel: Kernel, registers: RegisterGroups) -> Replacement:
    transforms = [transforms_of(kernel, mma, number) for number in mma.smem_operands]
    emit: Callable[[], ir.Value | None]
    if mma.op.name == MMA:
        emit = functools.partial(mma_sync.multiply, mma, mma_sync.layouts_for(mma, registers))
    elif mma.op.name == WGMMA:
        emit = functools.partial(wgmma.multiply, mma, *transforms)
    else:
        emit = functools.partial(tcgen05.multiply, mma, transforms)
    return Replacement(mma.op, emit, _described(mma.product))


def _why_not(product: Product) -> str:
    if product.sparse and product.lhs.element == "f32":
        return "a sparse MMA of f32 keeps one element of two, which JAX's metadata cannot say"
    types = {product.lhs.element, product.rhs.element}
    if (
        product.is_tcgen05
        and mma_limits.FP4 in types
        and types <= {mma_limits.FP4, *mma_limits.FP8}
    ):
        return "only in SMEM, and for a dense MMA, can FP4 be widened to bytes"
    if any(element.startswith("f6") for element in types):
        return "JAX cannot lay out 6-bit floats"
    return "the hardware has none for these types"


def _described(product: Product) -> str:
    lhs, rhs = product.lhs.element, product.rhs.element
    if lhs == "f32":
        return (
            f"made the {product} multiply its f32 operands as TF32, so its precision is TF32's: "
            "10 bits of fraction, truncated"
        )
    operands = lhs if lhs == rhs else f"{lhs} and {rhs}"
    return f"supplied the {product} of {operands} with an {product.accumulator.element} accumulator"


REWRITE = Rewrite("mosaic-fit-mma", element_types.RULE, _supply, erases_others=True)
