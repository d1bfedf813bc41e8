"""Fits independent groups of MMAs by one plan, since a new analysis for each would be quadratic.

    each group:  search on its own island  -->  its choice, its boundary and its remark
    all of them: one plan on the whole kernel, from those choices

The islands only speed up the search. What is applied has been planned with every op in view.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, joined
from mosaic_passes.rewrites.fit import drafts, groups, islands, patterns, remarks
from mosaic_passes.rewrites.fit.apply import apply
from mosaic_passes.rewrites.fit.choose import search
from mosaic_passes.rewrites.fit.choose.options import Options
from mosaic_passes.rewrites.fit.plan import Plan, plan_padding


class _Share(NamedTuple):
    """What is kept of a draft. Its plan holds far more memory."""

    # The first MMA of each group.
    seeds: list[Mma]
    rank: int
    boundary: Collection[ir.Operation]
    where: Position
    outcome: Outcome
    growing: list[Buffer]
    staging_bytes: int


def fit_all(first: Mma, peers: Iterable[Mma], kernel: Kernel) -> Outcome | None:
    """None if `first` is better fitted alone. A peer that is left out gets its own turn."""
    apart = _apart(itertools.chain([first], peers), kernel)
    if len(two := list(itertools.islice(apart, 2))) < 2 or two[0][0] != first:
        return None
    try:
        shares = [_share(*two[0], kernel)]
    except DoesNotFit:
        raise
    except Declined:
        return None
    for mma, island in itertools.chain(two[1:], apart):
        with contextlib.suppress(Declined):
            shares.append(_share(mma, island, kernel))
    # What fits in memory alone may not fit beside the others.
    while len(shares) > 1:
        try:
            plan = _joint_plan(shares, kernel)
        except Declined:
            shares = shares[: len(shares) // 2]
        else:
            return _apply(plan, shares, kernel)
    return None


def _apart(mmas: Iterable[Mma], kernel: Kernel) -> Iterator[tuple[Mma, islands.Island]]:
    """Those whose plans would have no op in common, each with the ops of its plan."""
    taken: set[islands.Island | None] = {None}
    for mma in mmas:
        island = islands.island_of(mma.op, kernel)
        if island and island not in taken and mma in island.mmas:
            if taken.isdisjoint(own := islands.planned_with(mma, kernel)):
                yield mma, islands.joined(own)
            taken.update(own)


def _share(first: Mma, island: islands.Island, kernel: Kernel) -> _Share:
    draft = drafts.draft(first, kernel, island)
    allocator = draft.plan.allocator
    assert allocator
    growing = list(allocator.growth)
    staging = allocator.added_smem - allocator.cost_of_growing(growing).smem_bytes
    seeds, outcome = [group[0] for group in draft.groups], remarks.outcome_of(draft)
    where = position(first.op)
    return _Share(seeds, draft.rank, draft.ties.boundary, where, outcome, growing, staging)


def _joint_plan(shares: list[_Share], kernel: Kernel) -> Plan:
    mmas = groups.sound_mmas(kernel)
    ties = patterns.find_ties(kernel, mmas, {op for share in shares for op in share.boundary})
    ranks = {seed: share.rank for share in shares for seed in share.seeds}
    found = groups.sharing_data(list(ranks), mmas, ties)
    if len(found) != len(ranks):
        raise Declined("the groups share data")
    choices = (
        next(itertools.islice(search.choices(group, ties, Options), ranks[group[0]], None))
        for group in found
    )
    choice = functools.reduce(operator.or_, choices)
    return plan_padding(ties, list(itertools.chain(*found)), choice)


def _apply(plan: Plan, shares: list[_Share], kernel: Kernel) -> Outcome:
    """Each pays for its own buffers. Staging memory is shared, so the first to need it pays."""
    assert plan.allocator
    costs = [plan.allocator.cost_of_growing(share.growing) for share in shares]
    unpaid = apply(plan, kernel).smem_bytes - sum(cost.smem_bytes for cost in costs)
    outcomes = []
    for share, cost in zip(shares, costs, strict=True):
        paid = unpaid if share is shares[-1] else min(unpaid, share.staging_bytes)
        unpaid -= paid
        own = dataclasses.replace(
            share.outcome.cost, smem_bytes=cost.smem_bytes + paid, tmem_columns=cost.tmem_columns
        )
        outcomes.append((share.where, dataclasses.replace(share.outcome, cost=own)))
    return joined(outcomes)
