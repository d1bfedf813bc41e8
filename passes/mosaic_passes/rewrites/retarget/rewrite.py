"""Chooses the way from a kernel's MMAs to those of its target."""

import dataclasses
from collections.abc import Callable

from jaxlib.mlir import ir

from mosaic_passes.hardware.targets import Feature
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import WGMMA
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite, slow_in_loop
from mosaic_passes.rewrites.retarget import wgmma_ops
from mosaic_passes.rewrites.retarget.from_tcgen05.rewrite import replace_tmem
from mosaic_passes.rewrites.retarget.to_mma import rewrite as to_mma
from mosaic_passes.rewrites.retarget.to_tcgen05.rewrite import replace_wgmmas
from mosaic_passes.rules.mma import op_not_on_target
from mosaic_passes.rules.mma.op_not_on_target import BY_MMA, INTEGERS, family_of, is_left_for_mma
from mosaic_passes.rules.rule import Rule


def _retarget(op: ir.Operation, kernel: Kernel) -> Outcome:
    assert kernel.target
    way = family_of(op), kernel.target.mma_family
    if way == ("wgmma", "tcgen05"):
        return _to_tcgen05_or_else_mma(kernel)
    if way == ("wgmma", "mma"):
        return to_mma.take_on(kernel)
    if way[0] == "tcgen05":
        return replace_tmem(kernel)
    raise Declined(f"{kernel.target.name} has no MMA that can take its place")


def _to_tcgen05_or_else_mma(kernel: Kernel) -> Outcome:
    assert kernel.target
    sums = {mma.product.accumulator.element for mma in wgmma_ops.wgmmas_of(kernel)}
    if "i32" in sums and not kernel.target.has(Feature.INTEGER_TCGEN05):
        return to_mma.take_on(kernel, INTEGERS, f"{kernel.target.name} has no tcgen05 for integers")
    try:
        return replace_wgmmas(kernel)
    except Declined as reason:
        outcome = to_mma.take_on(kernel, because=f"tcgen05_mma will not do: {reason}")
    what, avoided_by = "mma takes the place of wgmma", "remove what keeps tcgen05_mma from doing so"
    return dataclasses.replace(outcome, slow=slow_in_loop(kernel.ops(WGMMA), what, avoided_by))


def _not_taken_on(kernel: Kernel) -> list[ir.Operation]:
    """While some wgmmas wait to become `mma`, so do the others."""
    waits = BY_MMA in kernel.root.attributes
    return [op for op in _RULE.candidates(kernel) if not (waits and family_of(op) == "wgmma")]


def _left_for_mma(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in _RULE.candidates(kernel) if is_left_for_mma(op, kernel)]


def _ready_for_mma(kernel: Kernel) -> list[ir.Operation]:
    return [] if to_mma.unfitted(kernel) else _left_for_mma(kernel)


def _on(candidates: Callable[[Kernel], list[ir.Operation]]) -> Rule:
    return dataclasses.replace(_RULE, candidates=candidates)


_RULE = op_not_on_target.RULE
REWRITE = Rewrite("mosaic-retarget", _on(_not_taken_on), _retarget, erases_others=True)
FINISH_WITH_MMA = Rewrite(
    "mosaic-fit-mma", _on(_left_for_mma), to_mma.finish, erases_others=True, is_last=True
)
# For `mosaic-retarget` alone, which leaves the rest to `mosaic-fit-mma`.
FINISH_IF_FITTED = dataclasses.replace(FINISH_WITH_MMA, name=REWRITE.name, rule=_on(_ready_for_mma))
