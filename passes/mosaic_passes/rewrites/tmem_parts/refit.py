"""Starts the planner for a fault of a buffer in TMEM, where no MMA has an illegal shape."""

from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import format_shape, is_tmem, round_up
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite, WithPeers
from mosaic_passes.rewrites.fit import patterns, planner
from mosaic_passes.rewrites.fit.apply import apply
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.buffers import side_stores, tmem
from mosaic_passes.rewrites.fit.choose.choice import Choice
from mosaic_passes.rewrites.fit.parts.simplify import simplify
from mosaic_passes.rewrites.fit.plan import plan_padding
from mosaic_passes.rewrites.fit.values import boundary
from mosaic_passes.rules.copies import tmem_copy
from mosaic_passes.rules.memory import tmem_shape, tmem_slice
from mosaic_passes.rules.mma import scales

RULES = (scales.RULE, tmem_slice.RULE, tmem_shape.RULE, tmem_copy.RULE, side_stores.STORED_METADATA)


@WithPeers
def _refit(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    if mma := _mma_near(op, kernel):
        others = (_mma_near(each, kernel) for each in peers)
        return planner.fit(mma.op, kernel, (each.op for each in others if each))
    buffer = _buffers_of(op, kernel)[0]
    return simplify(buffer, kernel) or _pad_alone(buffer, kernel)


def _buffers_of(op: ir.Operation, kernel: Kernel) -> list[Buffer]:
    values = op.results if op.results and is_tmem(op.results[0].type) else op.operands
    return [kernel.buffer(value) for value in values if is_tmem(value.type)]


def _mma_near(op: ir.Operation, kernel: Kernel) -> Mma | None:
    users = (access.op for buffer in _buffers_of(op, kernel) for access in buffer.accesses)
    return Mma.of(op) or next(filter(None, map(Mma.of, users)), None)


def _pad_alone(buffer: Buffer, kernel: Kernel) -> Outcome:
    """For one that only holds values."""
    at_boundary: set[ir.Operation] = set()
    while True:
        ties = patterns.find_ties(kernel, [], at_boundary)
        axes = [ties.buffer_axis(buffer, dim) for dim in range(2)]
        paddings = {
            axis: Padding(axis.size, round_up(axis.size, granule))
            for axis, granule in zip(axes, tmem.GRANULES, strict=True)
        }
        try:
            for axis in (axis for axis, each in paddings.items() if each.changes and axis.blocker):
                raise Declined(f"its values cannot grow, because {axis.blocker}", axis.obstacles)
            plan = plan_padding(ties, [], Choice(paddings))
            break
        except Declined as reason:
            if not (more := set(filter(boundary.admits, reason.obstacles)) - at_boundary):
                raise
            at_boundary = at_boundary | more
    if buffer not in plan.storages:
        raise Declined("no MMA, load or store uses it")
    shape = format_shape([padding.padded for padding in paddings.values()])
    return Outcome(f"padded {buffer} to {shape}", apply(plan, kernel))


REWRITES = tuple(Rewrite("mosaic-fit-mma", rule, _refit, erases_others=True) for rule in RULES)
