"""Searches for the plan of one group of MMAs, and of the repeats of its statement."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit import groups, patterns
from mosaic_passes.rewrites.fit.choose import search
from mosaic_passes.rewrites.fit.choose.choice import Choice
from mosaic_passes.rewrites.fit.choose.options import Options, SwizzlesOnly
from mosaic_passes.rewrites.fit.islands import Island
from mosaic_passes.rewrites.fit.plan import Plan, plan_padding, plan_swizzles
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values import boundary

_MAX_PLANS = 48
# Another arrangement may let TMA make a copy that would take threads in the first.
_MAX_SLOW_PLANS = 8
# Repeats that do not fit in like shapes may still fit in unlike ones.
_MAX_TRIED_ONE_BY_ONE = 8


class Setting(NamedTuple):
    options: type[Options]
    plan: Callable[[Ties, list[Mma], Choice], Plan]


ANY_SHAPE, SAME_SHAPE = Setting(Options, plan_padding), Setting(SwizzlesOnly, plan_swizzles)


class Draft(NamedTuple):
    """A plan, and how the search came by it."""

    plan: Plan
    ties: Ties
    groups: list[list[Mma]]
    choice: Choice
    # How many cheaper choices each group has passed over.
    rank: int


def draft(first: Mma, kernel: Kernel, within: Island | None = None) -> Draft:
    """It looks at the whole kernel, unless it is to stay `within` a part."""
    try:
        return with_boundary(first, kernel, set(), within)
    except Declined as reason:
        # A legal MMA that takes the result through memory need not be padded along with it.
        mmas = within.mmas if within else groups.sound_mmas(kernel)
        if not (spared := groups.transfers_of_legal_mmas(kernel, mmas)):
            raise
        try:
            return with_boundary(first, kernel, spared, within)
        except Declined:
            raise reason from None


def with_boundary(
    first: Mma, kernel: Kernel, at_boundary: set[ir.Operation], within: Island | None = None
) -> Draft:
    """The boundary is the slow way, so an op goes there only once it has stood in the way."""
    mmas = within.mmas if within else groups.sound_mmas(kernel)
    while True:
        ties = patterns.find_ties(kernel, mmas, at_boundary, within.ops if within else None)
        try:
            found = _with_repeats(first, mmas, ties)
            if found.plan.changes_nothing:
                raise Declined("no shape or swizzle mends it")
            return found
        except Declined as reason:
            places = {(each.name, position(each)) for each in reason.obstacles - at_boundary}
            alike = (each for each in ties.ops if (each.name, position(each)) in places)
            known = (each for each in alike if each in reason.obstacles or position(each).file)
            if not (more := set(filter(boundary.admits, known)) - at_boundary):
                raise
            at_boundary = at_boundary | more


@derived
def found_too_large(kernel: Kernel) -> dict[Mma, str]:
    """The repeats of a statement that do not fit in memory together, with the reason."""
    return {}


def _with_repeats(first: Mma, mmas: list[Mma], ties: Ties) -> Draft:
    repeats = groups.repeats_of(first, ties.kernel)
    alike = groups.sharing_data([first, *repeats], mmas, ties)
    if len(alike) > 1:
        try:
            return cheapest(alike, ties, ANY_SHAPE)
        except Declined as reason:
            if isinstance(reason, DoesNotFit) and len(alike) > _MAX_TRIED_ONE_BY_ONE:
                found_too_large(ties.kernel).update(dict.fromkeys(repeats, str(reason)))
                raise
    return cheapest(alike[:1], ties, ANY_SHAPE)


def cheapest(alike: list[list[Mma]], ties: Ties, setting: Setting) -> Draft:
    """A dearer shape may fit in memory, or suit the copies, where the cheapest does not.

    The groups are `alike`, so they go through their choices in step.
    """
    mmas, reasons = list(itertools.chain(*alike)), []
    in_step = zip(*(search.choices(group, ties, setting.options) for group in alike), strict=False)
    found: list[Draft] = []
    try:
        for rank, choices in enumerate(itertools.islice(in_step, _MAX_PLANS)):
            choice = functools.reduce(operator.or_, choices)
            try:
                found.append(Draft(setting.plan(ties, mmas, choice), ties, alike, choice, rank))
            except Declined as reason:
                reasons.append(reason)
            if found and (not found[-1].plan.slow_copies or len(found) == _MAX_SLOW_PLANS):
                break
    except Declined as reason:
        reasons.append(reason)
    if found:
        return min(found, key=lambda each: each.plan.slow_copies)
    too_large = [reason for reason in reasons if isinstance(reason, DoesNotFit)]
    chosen = min(too_large, key=lambda reason: reason.share, default=reasons[0])
    chosen.obstacles = next((each.obstacles for each in reasons if each.obstacles), frozenset())
    raise chosen
