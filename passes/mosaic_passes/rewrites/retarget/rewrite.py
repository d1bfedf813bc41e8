"""Chooses the way from a kernel's MMAs to those of its target."""

from jaxlib.mlir import ir

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.retarget.to_tcgen05.rewrite import replace_wgmmas
from mosaic_passes.rules.mma import op_not_on_target


def _retarget(op: ir.Operation, kernel: Kernel) -> Outcome:
    assert kernel.target
    if op_not_on_target.family_of(op) == "wgmma" and kernel.target.mma_family == "tcgen05":
        return replace_wgmmas(kernel)
    raise Declined(f"{kernel.target.name} has no MMA that can take its place")


REWRITE = Rewrite("mosaic-retarget", op_not_on_target.RULE, _retarget, erases_others=True)
