"""The planner, and the passes that are settings of it.

`mosaic-fit-mma` may change anything. `mosaic-pad-m` is the same for sparse MMAs alone, and
`mosaic-reswizzle` keeps every shape.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.hardware.product import Product
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_tmem, position
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.fit import foresight, groups, patterns, relay
from mosaic_passes.rewrites.fit.apply import apply
from mosaic_passes.rewrites.fit.buffers import tmem_plan
from mosaic_passes.rewrites.fit.choose import search
from mosaic_passes.rewrites.fit.choose.arrangement import Arrangement
from mosaic_passes.rewrites.fit.choose.choice import Choice, Fit
from mosaic_passes.rewrites.fit.choose.options import Options, SwizzlesOnly
from mosaic_passes.rewrites.fit.parts.simplify import simplify_operands
from mosaic_passes.rewrites.fit.plan import Plan, plan_padding, plan_swizzles
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values import boundary, detaching, unit_dims
from mosaic_passes.rules.mma import operand_order, operand_swizzle, sparse_m

_MAX_PLANS = 48
# Another arrangement may let TMA make a copy that would take threads in the first.
_MAX_SLOW_PLANS = 8
# Repeats that do not fit in like shapes may still fit in unlike ones.
_MAX_TRIED_ONE_BY_ONE = 8


class _Setting(NamedTuple):
    options: type[Options]
    plan: Callable[[Ties, list[Mma], Choice], Plan]


_ANY_SHAPE, _SAME_SHAPE = _Setting(Options, plan_padding), _Setting(SwizzlesOnly, plan_swizzles)


def fit(op: ir.Operation, kernel: Kernel) -> Outcome:
    first, too_large = Mma(op), _found_too_large(kernel)
    if first in too_large:
        raise Declined(too_large[first])
    if first not in (mmas := groups.sound_mmas(kernel)):
        raise Declined("the MMA has another fault, which no shape mends")
    if unit_dims.drop(kernel):
        return Outcome("made vectors of the values that have one row or one column")
    try:
        plan, description = _plan(first, mmas, kernel)
    except DoesNotFit:
        raise
    except Declined:
        [group] = groups.sharing_data([first], mmas, patterns.find_ties(kernel, mmas, ()))
        if outcome := simplify_operands(group, kernel):
            return outcome
        if found := relay.troublesome(group, kernel):
            return relay.relay(*found, kernel, "give the operand a whole buffer, or a stage of one")
        if not (planned := _plan_detached(op, group, kernel)):
            raise
        plan, description = planned
    slow = plan.sides.slow or tmem_plan.slow_way(plan.storages.values())
    slow = slow or boundary.slow_way(plan.steps)
    cost = dataclasses.replace(apply(plan, kernel), padding_share=_padding_share(plan))
    return Outcome(description, cost, slow=slow)


def _plan(first: Mma, mmas: list[Mma], kernel: Kernel) -> tuple[Plan, str]:
    try:
        return _plan_with_boundary(first, mmas, kernel, set())
    except Declined as reason:
        # A legal MMA that takes the result through memory need not be padded along with it.
        if not (spared := groups.transfers_of_legal_mmas(kernel, mmas)):
            raise
        try:
            return _plan_with_boundary(first, mmas, kernel, spared)
        except Declined:
            raise reason from None


def _plan_detached(op: ir.Operation, group: list[Mma], kernel: Kernel) -> tuple[Plan, str] | None:
    too_large = None
    for transfers in detaching.candidates(group, kernel):
        try:
            with detaching.detached(transfers, kernel) as added:
                return _plan_with_boundary(Mma(op), groups.sound_mmas(kernel), kernel, added)
        except DoesNotFit as reason:
            too_large = too_large or reason
        except Declined:
            continue
    if too_large:
        raise too_large
    return None


def _padding_share(plan: Plan) -> float:
    written = sum(product.m * product.n * product.k for _, product, _ in plan.mmas)
    return 1 - written / sum(math.prod(fit.shape) for *_, fit in plan.mmas)


def _transpose(op: ir.Operation, kernel: Kernel) -> Outcome:
    mma = Mma(op)
    number = next(n for n in mma.smem_operands if not mma.product.is_k_major(n))
    finding = operand_order.RULE.check(op, kernel)
    advice = (finding and finding.help) or operand_order.RULE.help
    return relay.relay(mma, number, "K must be its last dimension in memory", kernel, advice)


def _plan_with_boundary(
    first: Mma, mmas: list[Mma], kernel: Kernel, at_boundary: set[ir.Operation]
) -> tuple[Plan, str]:
    """The boundary is the slow way, so an op goes there only once it has stood in the way."""
    while True:
        ties = patterns.find_ties(kernel, mmas, at_boundary)
        try:
            plan, description = _plan_with_repeats(first, mmas, ties)
            if plan.changes_nothing:
                raise Declined("no shape or swizzle mends it")
            return plan, description
        except Declined as reason:
            places = {(each.name, position(each)) for each in reason.obstacles - at_boundary}
            alike = (each for each in ties.ops if (each.name, position(each)) in places)
            known = (each for each in alike if each in reason.obstacles or position(each).file)
            if not (more := set(filter(boundary.admits, known)) - at_boundary):
                raise
            at_boundary = at_boundary | more


@derived
def _found_too_large(kernel: Kernel) -> dict[Mma, str]:
    """The repeats of a statement that do not fit in memory together, with the reason."""
    return {}


def _plan_with_repeats(first: Mma, mmas: list[Mma], ties: Ties) -> tuple[Plan, str]:
    """Each plan is followed by a new analysis, so one for each step would take quadratic time."""
    repeats = groups.repeats_of(first, mmas, ties.kernel)
    alike = groups.sharing_data([first, *repeats], mmas, ties)
    if len(alike) > 1:
        try:
            choice, plan = _cheapest_plan(alike, ties, _ANY_SHAPE)
        except Declined as reason:
            if isinstance(reason, DoesNotFit) and len(alike) > _MAX_TRIED_ONE_BY_ONE:
                _found_too_large(ties.kernel).update(dict.fromkeys(repeats, str(reason)))
                raise
        else:
            others = f", with {sum(map(len, alike)) - 1} more from repeats of this statement"
            return plan, _described(first, choice, plan, ties.kernel, others)
    choice, plan = _cheapest_plan(alike[:1], ties, _ANY_SHAPE)
    others = f", with {len(alike[0]) - 1} more that share its data" if alike[0][1:] else ""
    return plan, _described(first, choice, plan, ties.kernel, others)


def _cheapest_plan(alike: list[list[Mma]], ties: Ties, setting: _Setting) -> tuple[Choice, Plan]:
    """A dearer shape may fit in memory, or suit the copies, where the cheapest does not.

    The groups are `alike`, so they go through their choices in step.
    """
    mmas, reasons = list(itertools.chain(*alike)), []
    in_step = zip(*(search.choices(group, ties, setting.options) for group in alike), strict=False)
    plans: list[tuple[Choice, Plan]] = []
    try:
        for choices in itertools.islice(in_step, _MAX_PLANS):
            choice = functools.reduce(operator.or_, choices)
            try:
                plans.append((choice, setting.plan(ties, mmas, choice)))
            except Declined as reason:
                reasons.append(reason)
            if plans and (not plans[-1][1].slow_copies or len(plans) == _MAX_SLOW_PLANS):
                break
    except Declined as reason:
        reasons.append(reason)
    if plans:
        return min(plans, key=lambda each: each[1].slow_copies)
    too_large = [reason for reason in reasons if isinstance(reason, DoesNotFit)]
    chosen = min(too_large, key=lambda reason: reason.share, default=reasons[0])
    chosen.obstacles = next((each.obstacles for each in reasons if each.obstacles), frozenset())
    raise chosen


def _described(first: Mma, choice: Choice, plan: Plan, kernel: Kernel, others: str) -> str:
    product, fit = first.product, choice.fits[0]
    subject = "the sparse MMA" if product.sparse else f"the {product}"
    parts = [f"padded {subject} from {_growth(product, fit)}"] if _growth(product, fit) else []
    if fit.count > 1:
        parts.append(f"split {'it' if parts else subject} into {fit.count}")
    in_tmem = (
        buffer for buffer in (*plan.storages, *plan.sides.heightened) if is_tmem(buffer.type)
    )
    parts = parts or list(dict.fromkeys(f"laid out {buffer} anew" for buffer in in_tmem))
    if not parts:
        buffers = dict.fromkeys(kernel.buffer(first.operand(n)) for n in first.smem_operands)
        changed = [b for b in buffers if b in plan.storages] or buffers
        parts = [_arranged(buffer, choice.arrangements[buffer]) for buffer in changed]
    grown = {_growth(*each[1:]): None for each in plan.mmas}.keys() - {"", _growth(product, fit)}
    others += "".join(f", one from {growth}" for growth in sorted(grown))
    slow = [step.op for step in plan.steps if isinstance(step, boundary.Crossing)]
    trips = f"; {boundary.described(slow)}" if slow else ""
    return " and ".join(parts) + others + trips


def _growth(product: Product, fit: Fit) -> str:
    sizes = zip("MNK", (product.m, product.n, product.k), fit.shape, strict=True)
    return " and ".join(f"{name}={old} to {name}={new}" for name, old, new in sizes if old != new)


def _arranged(buffer: Buffer, arrangement: Arrangement) -> str:
    panels = ", in panels of columns" * arrangement.in_panels
    return f"gave {buffer} the {arrangement.swizzle}-byte swizzle{panels}"


def _reswizzle(op: ir.Operation, kernel: Kernel) -> Outcome:
    mma = Mma(op)
    _, plan = _cheapest_plan(*_swizzle_group(kernel, mma), _SAME_SHAPE)
    moves = (f"{buffer} to the {each.swizzle}-byte swizzle" for buffer, each in plan.pins.items())
    return Outcome(f"moved {' and '.join(moves)}", apply(plan, kernel))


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
        Rewrite("mosaic-fit-mma", rule, fit, erases_others=True)
        for rule in (*foresight.STATED_FAULTS, *foresight.FORESEEN)
    ),
)
PAD_M = Rewrite("mosaic-pad-m", sparse_m.RULE, fit, erases_others=True)
RESWIZZLE = Rewrite("mosaic-reswizzle", operand_swizzle.RULE, _reswizzle, is_in_place=True)
