"""Replaces `wgmma`s by `mma` in two steps, before and after the other rewrites.

The first only marks the kernel. The others then fit its `wgmma`s as they would for Hopper, since
`mma.sync` can use the same registers and `ldmatrix` the same tiles. The second emits those two.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware.mma_limits import FP8
from mosaic_passes.hardware.targets import Feature
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import WGMMA, Mma
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome
from mosaic_passes.rewrites.element_types.instructions import RULES_ON_MMAS
from mosaic_passes.rewrites.fit import groups
from mosaic_passes.rewrites.retarget import wgmma_ops
from mosaic_passes.rewrites.retarget.to_mma import release
from mosaic_passes.rewrites.retarget.to_mma.multiply import Multiplication
from mosaic_passes.rules import all_violations
from mosaic_passes.rules.mma.op_not_on_target import ALL, BY_MMA, is_left_for_mma


def take_on(kernel: Kernel, which: str = ALL, because: str = "") -> Outcome:
    """`which` is the value of the mark, and `because` says why no better MMA will do."""
    assert kernel.target
    wgmma_ops.syncs_of(kernel)
    mmas = wgmma_ops.wgmmas_of(kernel)
    if not kernel.warpgroups:
        raise Declined("the launch's block is not a known number of warpgroups")
    if not kernel.target.has(Feature.FP8) and any(m.product.rhs.element in FP8 for m in mmas):
        raise Declined(f"{kernel.target.name} has no MMA for 8-bit floats")
    kernel.root.attributes[BY_MMA] = ir.StringAttr.get(which)
    if not (count := len(_taken_on(kernel))):
        return Outcome("removed the fences and waits of wgmma")
    what = (
        f"{count} wgmmas by mma, which load their"
        if count > 1
        else "the wgmma by mma, which loads its"
    )
    return Outcome(f"replaced {what} operands with ldmatrix{because and ', since '}{because}")


def finish(_: ir.Operation, kernel: Kernel) -> Outcome:
    ops, dead = _taken_on(kernel), _faulty_but_dead(kernel)
    plans = {op: Multiplication(Mma(op), kernel) for op in ops if op not in dead}
    # The port of any other wgmmas still needs these.
    for sync in wgmma_ops.syncs_of(kernel) if len(ops) == len(kernel.ops(WGMMA)) else ():
        sync.op.erase()
    _replace(plans)
    for op in dead:
        emit.replace(op, op.operands[0])
    del kernel.root.attributes[BY_MMA]
    return Outcome("")


def _replace(plans: dict[ir.Operation, Multiplication]) -> None:
    last = release.last_of_each_run(list(plans))
    for op, plan, is_last in [(op, plan, op in last) for op, plan in plans.items()]:
        with ir.InsertionPoint(op), op.location:
            result = plan.emit()
            if is_last:
                release.finish_reads(op)
        emit.replace(op, result)


def _taken_on(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in kernel.ops(WGMMA) if is_left_for_mma(op, kernel)]


def unfitted(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in _taken_on(kernel) if any(groups.faults_of(Mma(op), kernel, RULES_ON_MMAS))]


def _faulty_but_dead(kernel: Kernel) -> list[ir.Operation]:
    """Nothing fits an MMA whose result goes unused. Declines if any other has a fault."""
    faulty = unfitted(kernel)
    for violation in all_violations(kernel.module, RULES_ON_MMAS) if faulty else ():
        if violation.op in faulty and not violation.finding.stands_alone:
            raise Declined(f"a wgmma has to be fitted first, since it breaks {violation.rule.name}")
    return faulty
