"""The `mosaic-fit-mma` pass: pads and splits an MMA of any shape into legal ones.

Padding a dimension pads its whole axis: every value and operand buffer that shares it.

    GMEM --copy--> SMEM operand --MMA--> accumulator --arithmetic--> masked store --> GMEM, SMEM
                   [------------------ all of these grow ------------------]

Along M and N the padding is junk, since no element of a product depends on another row or column.
Along K it is zero in both operands. It is dropped where values leave the registers, and replaced
by a neutral element where they are reduced.
"""

import dataclasses
import functools
import itertools
import operator

from jaxlib.mlir import ir

from mosaic_passes.driver.state import PassState
from mosaic_passes.hardware import swizzles
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites import reswizzle
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.fit_mma import search
from mosaic_passes.rewrites.fit_mma.axes import Partition
from mosaic_passes.rewrites.fit_mma.choice import Choice
from mosaic_passes.rewrites.fit_mma.options import axes_of
from mosaic_passes.rewrites.fit_mma.plan import Plan
from mosaic_passes.rewrites.fit_mma.ties import Ties
from mosaic_passes.rules.mma import (
    element_types,
    memory_space,
    op_not_on_target,
    operand_order,
    operand_swizzle,
    products,
    size_k,
    size_m,
    size_n,
    sparse_m,
)
from mosaic_passes.rules.rule import Finding, Rule

NAME = "mosaic-fit-mma"
_MAX_PLANS = 48
# Repeats that do not fit in like shapes may still fit in unlike ones.
_MAX_TRIED_ONE_BY_ONE = 8
_SHAPE_RULES = (size_m.RULE, size_n.RULE, size_k.RULE)
# No shape mends these.
_OTHER_FAULTS = (
    op_not_on_target.RULE,
    element_types.RULE,
    memory_space.RULE,
    operand_order.RULE,
)


def _is_sound(mma: Mma, kernel: Kernel) -> bool:
    return bool(products.product_of(mma, kernel)) and not any(
        mma.op in _candidates(kernel, rule) and rule.check(mma.op, kernel) for rule in _OTHER_FAULTS
    )


@derived
def _candidates(kernel: Kernel, rule: Rule) -> set[ir.Operation]:
    return set(rule.candidates(kernel))


def _groups_of(seeds: list[Mma], mmas: list[Mma], ties: Ties, kernel: Kernel) -> list[list[Mma]]:
    """Each of `seeds`, followed by every MMA that shares an axis or a buffer with it."""
    sharing: Partition[object] = Partition()
    for mma in mmas:
        buffers = [kernel.buffer(mma.operand(number)) for number in mma.smem_operands]
        axes = [ties.buffer_axis(b, dim) for b in buffers for dim in range(b.type.rank)]
        metadata = [] if mma.metadata is None else [kernel.buffer(mma.metadata)]
        sharing.join(mma, *axes_of(mma, ties), *buffers, *axes, *metadata)
    groups: dict[object, list[Mma]] = {}
    for seed in seeds:
        groups.setdefault(sharing.find(seed), [seed])
    for mma in mmas:
        if (group := groups.get(sharing.find(mma))) and mma != group[0]:
            group.append(mma)
    return list(groups.values())


def _repeats_of(first: Mma, mmas: list[Mma], kernel: Kernel) -> list[Mma]:
    """The MMAs that an unrolled loop makes of the same statement, if their shape is at fault."""
    if not any(rule.check(first.op, kernel) for rule in _SHAPE_RULES):
        return []
    where, product = position(first.op), products.product_of(first, kernel)
    return [
        m for m in mmas if products.product_of(m, kernel) == product and position(m.op) == where
    ]


def _fit(op: ir.Operation, kernel: Kernel, state: PassState) -> Outcome:
    first, too_large = Mma(op), _found_too_large(kernel)
    if first in too_large:
        raise Declined(too_large[first])
    mmas = [m for op in products.mmas(kernel) if (m := Mma.of(op)) and _is_sound(m, kernel)]
    if first not in mmas:
        raise Declined("the MMA has another fault, which no shape mends")
    ties, repeats = Ties(kernel, mmas), _repeats_of(first, mmas, kernel)
    groups = _groups_of([first, *repeats], mmas, ties, kernel)
    # Each plan is followed by a new analysis, so one for each step would take quadratic time.
    if len(groups) > 1:
        try:
            choice, plan = _cheapest_plan(groups, ties, kernel, state)
        except Declined as reason:
            if isinstance(reason, DoesNotFit) and len(groups) > _MAX_TRIED_ONE_BY_ONE:
                too_large.update(dict.fromkeys(repeats, str(reason)))
                raise
        else:
            others = f", with {sum(map(len, groups)) - 1} more from repeats of this statement"
            return Outcome(_described(first, choice, kernel) + others, plan.apply())
    group = groups[0]
    choice, plan = _cheapest_plan([group], ties, kernel, state)
    others = f", with {len(group) - 1} more that share its data" if len(group) > 1 else ""
    return Outcome(_described(first, choice, kernel) + others, plan.apply())


@derived
def _found_too_large(kernel: Kernel) -> dict[Mma, str]:
    """The repeats of a statement that do not fit in memory together, with the reason."""
    return {}


def _cheapest_plan(
    groups: list[list[Mma]], ties: Ties, kernel: Kernel, state: PassState
) -> tuple[Choice, Plan]:
    """A dearer shape may fit in memory, or suit the copies, where the cheapest does not.

    The groups are alike, so they go through their choices in step.
    """
    mmas, reasons = list(itertools.chain(*groups)), []
    in_step = zip(*(search.choices(group, ties, kernel) for group in groups), strict=False)
    try:
        for choices in itertools.islice(in_step, _MAX_PLANS):
            choice = functools.reduce(operator.or_, choices)
            try:
                return choice, Plan(kernel, state, ties, mmas, choice)
            except Declined as reason:
                reasons.append(reason)
    except Declined as reason:
        reasons.append(reason)
    too_large = [reason for reason in reasons if isinstance(reason, DoesNotFit)]
    raise min(too_large, key=lambda reason: reason.share, default=reasons[0])


def _described(first: Mma, choice: Choice, kernel: Kernel) -> str:
    product, fit = first.product, choice.fits[0]
    sizes = zip("MNK", (product.m, product.n, product.k), fit.shape, strict=True)
    changes = [f"{name}={old} to {name}={new}" for name, old, new in sizes if old != new]
    parts = [f"padded the {product} from {' and '.join(changes)}"] if changes else []
    if fit.count > 1:
        parts.append(f"split {'it' if parts else f'the {product}'} into {fit.count}")
    if not parts:
        buffers = dict.fromkeys(kernel.buffer(first.operand(n)) for n in first.smem_operands)
        parts = [f"gave {b} the {choice.arrangements[b].swizzle}-byte swizzle" for b in buffers]
    return " and ".join(parts)


def _inferred_too_wide(op: ir.Operation, kernel: Kernel) -> Finding | None:
    """Foresees the swizzle that layout inference will choose, where nothing can sway it."""
    mma = Mma.of(op)
    if not mma or not (product := products.product_of(mma, kernel)):
        return None
    if any(rule.check(op, kernel) for rule in _RULES):
        return None
    for number in mma.smem_operands:
        swizzle = swizzles.likely_swizzle(product, number)
        finding = swizzle and operand_swizzle.check_choice(product, {number: swizzle})
        if (
            swizzle
            and finding
            and reswizzle.is_inferred(kernel, kernel.buffer(mma.operand(number)), swizzle)
        ):
            return finding
    return None


_RULES = (size_m.RULE, sparse_m.RULE, size_n.RULE, size_k.RULE, operand_swizzle.RULE)
_FORESEEN = dataclasses.replace(operand_swizzle.RULE, check=_inferred_too_wide)
REWRITES = tuple(Rewrite(NAME, rule, _fit, erases_others=True) for rule in (*_RULES, _FORESEEN))
