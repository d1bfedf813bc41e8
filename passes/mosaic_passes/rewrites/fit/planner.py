"""The planner, and the passes that are settings of it.

`mosaic-fit-mma` may change anything. `mosaic-pad-m` is the same for sparse MMAs alone, and
`mosaic-reswizzle` keeps every shape.
"""

import dataclasses
from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite, WithPeers
from mosaic_passes.rewrites.fit import drafts, foresight, groups, patterns, relay, remarks, together
from mosaic_passes.rewrites.fit.apply import apply
from mosaic_passes.rewrites.fit.choose import search
from mosaic_passes.rewrites.fit.choose.options import SwizzlesOnly
from mosaic_passes.rewrites.fit.parts.simplify import simplify_operands
from mosaic_passes.rewrites.fit.plan import Plan
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values import detaching, unit_dims
from mosaic_passes.rules.mma import operand_order, operand_swizzle, sparse_m


@WithPeers
def fit(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    first, too_large = Mma(op), drafts.found_too_large(kernel)
    if first in too_large:
        raise Declined(too_large[first])
    if not groups.is_sound(first, kernel):
        raise Declined("the MMA has another fault, which no shape mends")
    if unit_dims.drop(kernel):
        return Outcome("made vectors of the values that have one row or one column")
    if outcome := together.fit_all(first, map(Mma, peers), kernel):
        return outcome
    try:
        draft = drafts.draft(first, kernel)
    except DoesNotFit:
        raise
    except Declined:
        mmas = groups.sound_mmas(kernel)
        [group] = groups.sharing_data([first], mmas, patterns.find_ties(kernel, mmas, ()))
        if outcome := simplify_operands(group, kernel):
            return outcome
        if found := relay.troublesome(group, kernel):
            advice = "give the operand a whole buffer, or a stage of one"
            return relay.relay([relay.Request(*found, advice)], kernel)
        if not (detached := _draft_detached(op, group, kernel)):
            raise
        draft = detached
    outcome = remarks.outcome_of(draft)
    cost = dataclasses.replace(apply(draft.plan, kernel), padding_share=outcome.cost.padding_share)
    return dataclasses.replace(outcome, cost=cost)


def _draft_detached(op: ir.Operation, group: list[Mma], kernel: Kernel) -> drafts.Draft | None:
    too_large = None
    for transfers in detaching.candidates(group, kernel):
        try:
            with detaching.detached(transfers, kernel) as added:
                return drafts.with_boundary(Mma(op), kernel, added)
        except DoesNotFit as reason:
            too_large = too_large or reason
        except Declined:
            continue
    if too_large:
        raise too_large
    return None


@WithPeers
def _fit_swizzles(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    """Where `mosaic-reswizzle` has been asked first, it keeps the peers that it can mend."""
    is_alone = _can_reswizzle(op, kernel)
    return fit(op, kernel, (each for each in peers if is_alone or not _can_reswizzle(each, kernel)))


@WithPeers
def _transpose(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    return relay.relay((_for_k_major(each, kernel) for each in (op, *peers)), kernel)


def _for_k_major(op: ir.Operation, kernel: Kernel) -> relay.Request:
    mma = Mma(op)
    number = next(n for n in mma.smem_operands if not mma.product.is_k_major(n))
    finding = operand_order.RULE.check(op, kernel)
    advice = (finding and finding.help) or operand_order.RULE.help
    return relay.Request(mma, number, "K must be its last dimension in memory", advice)


def _reswizzle(op: ir.Operation, kernel: Kernel) -> Outcome:
    plan = _swizzle_plan(op, kernel)
    moves = (f"{buffer} to the {each.swizzle}-byte swizzle" for buffer, each in plan.pins.items())
    return Outcome(f"moved {' and '.join(moves)}", apply(plan, kernel))


def _swizzle_plan(op: ir.Operation, kernel: Kernel) -> Plan:
    return drafts.cheapest(*_swizzle_group(kernel, Mma(op)), drafts.SAME_SHAPE).plan


def _can_reswizzle(op: ir.Operation, kernel: Kernel) -> bool:
    try:
        _swizzle_plan(op, kernel)
    except Declined:
        return False
    return True


@derived
def swizzle_for(kernel: Kernel, operand: Buffer) -> int:
    """One that an MMA's operand can take as it is."""
    mma = next(filter(None, (Mma.of(access.op) for access in operand.accesses)))
    [group], ties = _swizzle_group(kernel, mma)
    return next(search.choices(group, ties, SwizzlesOnly)).arrangements[operand].swizzle


def transforms_for(kernel: Kernel, operand: Buffer) -> Transforms:
    return operand.transforms or Transforms.for_mma(swizzle_for(kernel, operand), operand.bits)


def _swizzle_group(kernel: Kernel, first: Mma) -> tuple[list[list[Mma]], Ties]:
    """No value changes its shape, so the kernel's data need not be followed."""
    buffers = (kernel.buffer(first.operand(number)) for number in first.smem_operands)
    partners = (mma for buffer in buffers for mma in groups.sharing_a_swizzle(kernel, buffer)[1])
    # The steps of an unrolled loop are alike, and one of them speaks for all.
    alike: dict[object, Mma] = {}
    for mma in (first, *partners):
        operands = (kernel.buffer(mma.operand(number)) for number in mma.smem_operands)
        alike.setdefault((mma.product, *operands), mma)
    mmas = list(alike.values())
    return [mmas], Ties(kernel, mmas)


FIT_MMA = (
    Rewrite("mosaic-fit-mma", operand_order.RULE, _transpose, erases_others=True),
    *(
        Rewrite(
            "mosaic-fit-mma",
            rule,
            _fit_swizzles if rule is operand_swizzle.RULE else fit,
            erases_others=True,
        )
        for rule in (*foresight.STATED_FAULTS, *foresight.FORESEEN)
    ),
)
PAD_M = Rewrite("mosaic-pad-m", sparse_m.RULE, fit, erases_others=True)
RESWIZZLE = Rewrite("mosaic-reswizzle", operand_swizzle.RULE, _reswizzle, is_in_place=True)
