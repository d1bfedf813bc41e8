"""Tells the author what a plan does."""

import itertools
import math

from mosaic_passes.hardware.product import Product
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rewrites.common.rewrite import Cost, Outcome
from mosaic_passes.rewrites.fit.buffers import tmem_plan
from mosaic_passes.rewrites.fit.choose.arrangement import Arrangement
from mosaic_passes.rewrites.fit.choose.choice import Fit
from mosaic_passes.rewrites.fit.drafts import Draft
from mosaic_passes.rewrites.fit.plan import Plan
from mosaic_passes.rewrites.fit.values import boundary


def outcome_of(draft: Draft) -> Outcome:
    """To be asked before the plan is applied, which tells the cost in memory."""
    plan = draft.plan
    slow = plan.sides.slow or tmem_plan.slow_way(plan.storages.values())
    slow = slow or boundary.slow_way(plan.steps)
    return Outcome(_described(draft), Cost(padding_share=_padding_share(plan)), slow=slow)


def _padding_share(plan: Plan) -> float:
    written = sum(product.m * product.n * product.k for _, product, _ in plan.mmas)
    return 1 - written / sum(math.prod(fit.shape) for *_, fit in plan.mmas)


def _described(draft: Draft) -> str:
    plan, choice, kernel = draft.plan, draft.choice, draft.ties.kernel
    first, *more = itertools.chain(*draft.groups)
    relation = "from repeats of this statement" if draft.groups[1:] else "that share its data"
    others = f", with {len(more)} more {relation}" if more else ""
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
