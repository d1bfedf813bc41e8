"""Plans many statements from one analysis of the kernel, since one for each would be quadratic."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.allocator import Allocator, DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome, WithPeers, joined
from mosaic_passes.rules.rule import Rule

_Item = TypeVar("_Item")
_Plan = TypeVar("_Plan")


def plan_and_allocate(
    items: Iterable[_Item], kernel: Kernel, plan: Callable[[_Item, Allocator], _Plan]
) -> list[tuple[_Plan, Cost]]:
    """Commits the SMEM of as many plans as fit. Declines only for the first item."""
    allocator, taken, planned = Allocator(kernel), list[_Item](), []
    for item in items:
        before = allocator.added_smem
        try:
            each = plan(item, allocator)
            allocator.require_fit()
        except Declined as reason:
            if not taken:
                raise
            if isinstance(reason, DoesNotFit) or allocator.added_smem != before:
                return plan_and_allocate(taken, kernel, plan)
            continue
        taken.append(item)
        planned.append((each, Cost(allocator.added_smem - before)))
    allocator.commit()
    return planned


def plan_each(items: Iterable[_Item], plan: Callable[[_Item], _Plan]) -> list[_Plan]:
    """For plans that take no memory. Declines only for the first item."""
    first, *others = items
    planned = [plan(first)]
    for item in others:
        with contextlib.suppress(Declined):
            planned.append(plan(item))
    return planned


def one_by_one(apply: Callable[[ir.Operation, Kernel], Outcome]) -> WithPeers:
    """For an `apply` that never declines, and after which the next needs no new analysis."""

    def apply_to_all(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
        outcomes = []
        for each in (op, *peers):
            with each.location:
                outcomes.append((position(each), apply(each, kernel)))
        return joined(outcomes)

    return WithPeers(apply_to_all)


def first_of_each(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> Iterator[_Item]:
    seen = set()
    for item in items:
        if (own := key(item)) not in seen:
            seen.add(own)
            yield item


@derived
def faulty_in_statement(kernel: Kernel, rule: Rule, where: Position) -> list[ir.Operation]:
    """The ops that break `rule`, of all that an unrolled loop has made of the statement."""
    return [op for op in _by_statement(kernel, rule).get(where, ()) if rule.check(op, kernel)]


@derived
def _by_statement(kernel: Kernel, rule: Rule) -> dict[Position, list[ir.Operation]]:
    found: dict[Position, list[ir.Operation]] = {}
    for op in rule.candidates(kernel):
        found.setdefault(position(op), []).append(op)
    return found
