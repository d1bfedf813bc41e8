"""Swaps all MMAs of a kernel that gain by it, once that has succeeded on a copy.

    swap -> fit every MMA -> pin every layout

The last two belong to it because it cannot be undone: where either declines or takes a slow way,
the kernel is better padded as it was written.
"""

import dataclasses
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.buffers import TMEM_ALLOC
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome, Rewrite
from mosaic_passes.rewrites.copies.rewrite import FINISH_FITTING
from mosaic_passes.rewrites.fit import planner
from mosaic_passes.rewrites.fit.values import unit_dims
from mosaic_passes.rewrites.layouts import rewrite as layouts
from mosaic_passes.rewrites.swap import edges, gain, operands
from mosaic_passes.rewrites.swap.region import find_region
from mosaic_passes.rewrites.swap.transpose import separate_values, transpose
from mosaic_passes.rewrites.tmem_parts import refit
from mosaic_passes.rules.layout.layout_inference import REFUSED
from mosaic_passes.rules.mma import size_m

# On a swapped MMA and on its pieces, while the rewrite runs.
_SWAPPED = "mosaic_opt.swapped"
_FIT = Rewrite("mosaic-fit-mma", size_m.RULE, planner.fit)


def _swap(op: ir.Operation, kernel: Kernel) -> Outcome:
    if obstacle := _obstacle(kernel):
        raise Declined(obstacle)
    return _swap_all(position(op), kernel)


@derived
def _obstacle(kernel: Kernel) -> str | None:
    if not gain.gaining(kernel):
        return "no MMA is clearly cheaper with its operands swapped"
    module = kernel.module.clone(ip=False).operation
    roots = [each.root for each in kernels_of(kernel.module)]
    copy = kernels_of(module)[roots.index(kernel.root)]
    copy.auto_barriers = kernel.auto_barriers
    try:
        _swap_all(Position(), copy)
    except Declined as reason:
        return str(reason)
    return None


def _swap_all(here: Position, kernel: Kernel) -> Outcome:
    """Gives the outcome for the MMA at `here`, which holds the others."""
    seeds, (smem, tmem) = gain.gaining(kernel), _memory(kernel)
    separate_values(kernel)
    _drop_unit_dims(kernel)
    operands.move_to_smem(find_region(seeds, kernel).mmas, kernel)
    edges.cut(find_region(seeds, kernel).crossings, kernel)
    region = find_region(seeds, kernel)
    first, *others = region.mmas
    where, product = position(first.op), first.product
    transpose(region, kernel)
    _drop_unit_dims(kernel)
    own, apart = _fit_all(region.mmas, kernel)
    kernel.root.attributes[REFUSED] = ir.UnitAttr.get()
    _apply(layouts.REWRITE, [kernel.root], kernel)

    description = f"swapped the operands of the {product}, so that M={product.m} becomes N"
    description += f", and those of {len(others)} more" * bool(others)
    description += "".join(f", then {outcome.description}" for outcome in own)
    new_smem, new_tmem = _memory(kernel)
    cost = Cost(
        max(0, new_smem - smem - sum(outcome.cost.smem_bytes for _, outcome in apart)),
        max(0, new_tmem - tmem - sum(outcome.cost.tmem_columns for _, outcome in apart)),
        max((outcome.cost.padding_share for outcome in own), default=0),
    )
    remarks = [(where, Outcome(description, cost)), *apart]
    _, outcome = remarks.pop(next((i for i, (at, _) in enumerate(remarks) if at == here), 0))
    return dataclasses.replace(outcome, others=tuple(remarks))


def _drop_unit_dims(kernel: Kernel) -> None:
    """Fitting would do that too, but with a remark that says nothing of the swap."""
    if unit_dims.drop(kernel):
        kernel.refresh()


def _fit_all(
    swapped: list[Mma], kernel: Kernel
) -> tuple[list[Outcome], list[tuple[Position, Outcome]]]:
    """Gives the outcomes for the swapped MMAs, and those for the others with their places."""
    for mma in swapped:
        mma.op.attributes[_SWAPPED] = ir.UnitAttr.get()
    own, apart = list[Outcome](), list[tuple[Position, Outcome]]()
    while found := next(_faults(kernel), None):
        rewrite, [op, *peers] = found
        is_swapped = _SWAPPED in op.attributes
        alike = [each for each in peers if (_SWAPPED in each.attributes) == is_swapped]
        outcomes = _apply(rewrite, [op, *alike], kernel)
        if is_swapped:
            own += (outcome for _, outcome in outcomes)
        else:
            apart += outcomes
    # Layout inference may choose a swizzle that the new order of the operands does not allow.
    while unpinned := [op for op in kernel.ops(*MMAS) if _is_left_to_inference(op, kernel)]:
        _apply(_FIT, unpinned, kernel)
    for op in kernel.ops(*MMAS):
        if _SWAPPED in op.attributes:
            del op.attributes[_SWAPPED]
    return own, apart


def _faults(kernel: Kernel) -> Iterator[tuple[Rewrite, list[ir.Operation]]]:
    for rewrite in (FINISH_FITTING, *planner.FIT_MMA, *refit.REWRITES):
        rule = rewrite.rule
        if faulty := [op for op in rule.candidates(kernel) if rule.check(op, kernel)]:
            yield rewrite, faulty


def _is_left_to_inference(op: ir.Operation, kernel: Kernel) -> bool:
    if _SWAPPED not in op.attributes:
        return False
    mma = Mma(op)
    return not all(kernel.buffer(mma.operand(number)).pins for number in mma.smem_operands)


def _apply(
    rewrite: Rewrite, ops: list[ir.Operation], kernel: Kernel
) -> list[tuple[Position, Outcome]]:
    """To the first of `ops`, and to as many of the others as it takes along."""
    where, outcome = position(ops[0]), rewrite.run(ops[0], kernel, ops[1:])
    kernel.refresh()
    outcomes = [(where, dataclasses.replace(outcome, others=())), *outcome.others]
    # A copy that TMA cannot make is as slow either way.
    for _, each in outcomes if rewrite is not FINISH_FITTING else ():
        if each.slow:
            raise Declined(each.slow.message)
    return outcomes


def _memory(kernel: Kernel) -> tuple[int, int]:
    """Bytes of SMEM, and columns of TMEM."""
    return kernel.smem_bytes or 0, sum(op.result.type.shape[1] for op in kernel.ops(TMEM_ALLOC))


REWRITE = Rewrite("mosaic-fit-mma", size_m.RULE, _swap, erases_others=True)
