"""Keeps a contiguous copy, which JAX does not clip, from running over the edges of its array.

    if the box is inside the array:  the copy as it was
    else:                            threads make it, and leave out what is outside

As written, a copy gets this only where it surely overhangs. One that a rewrite has changed may have
lost a tensor map that clipped it, so it gets this unless it surely does not, or promises that.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.analysis import overhang, tma
from mosaic_passes.analysis.tiling import as_lowered, foreseen_transforms
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.buffers import TMA_COPIES
from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.batches import faulty_in_statement, first_of_each, plan_each
from mosaic_passes.rewrites.common.rewrite import (
    Outcome,
    Rewrite,
    Slow,
    WithPeers,
    joined,
    slow_in_loop,
)
from mosaic_passes.rewrites.copies.by_threads import ThreadCopy
from mosaic_passes.rules.copies import tma_overhang

# On a copy that runs only where its box is inside the array.
_GUARDED = "mosaic_opt.guarded"


class _Form(NamedTuple):
    """A statement, with all that decides whether its copy gets a tensor map."""

    name: str
    where: Position
    copy: tma.TmaCopy


def mark_changed_copies(module: ir.Operation, original: ir.Operation) -> bool:
    """Leaves to `AFTER_OTHERS` those that may overhang. Returns whether it has found a new one."""
    marked = False
    written = functools.cache(lambda: {form for _, _, form in _contiguous_copies(original)})
    for op, kernel, form in _contiguous_copies(module):
        is_seen_to = _GUARDED in op.attributes or tma.MUST_CLIP in op.attributes
        if is_seen_to or overhang.promises_bounds(op) or form in written():
            continue
        if overhang.unproven_bounds(op, form.copy, kernel) and _lowered(op, kernel).is_bulk:
            op.attributes[tma.MUST_CLIP], marked = ir.UnitAttr.get(), True
    return marked


def _contiguous_copies(module: ir.Operation) -> Iterator[tuple[ir.Operation, Kernel, _Form]]:
    for kernel in kernels_of(module):
        for op in kernel.ops(*TMA_COPIES):
            if copy := overhang.contiguous_copy(op, kernel):
                foreseen = foreseen_transforms(tma.smem_buffer(op, kernel), kernel)
                copy = tma.transformed(kernel, copy, copy.transforms or foreseen)
                yield op, kernel, _Form(op.name, position(op), copy)


def _lowered(op: ir.Operation, kernel: Kernel) -> tma.TmaCopy:
    copy = as_lowered(op, kernel)
    assert copy
    return copy


class _Guards(NamedTuple):
    """For the copies of one statement."""

    copies: list[tuple[ir.Operation, ThreadCopy, list[overhang.Bound]]]
    where: Position
    slow: Slow | None


@WithPeers
def _guard(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
    """Also the other copies of their statements."""
    firsts = first_of_each((op, *peers), lambda each: (each.name, position(each)))
    planned = plan_each(firsts, functools.partial(_plan_guards, Allocator(kernel)))
    copies = [each for guards in planned for each in guards.copies]
    buffers = dict.fromkeys(tma.smem_buffer(each, kernel) for each, *_ in copies)
    for access in (access for buffer in buffers if not buffer.pins for access in buffer.accesses):
        emit.drop_optimized(access.op)  # The threads' code holds the buffer to no swizzle.
    for each, move, bounds in copies:
        _keep_for_inside(each, bounds)
        move.apply()
    description = (
        "had threads make the copy wherever it overhangs its array, because JAX does not clip a "
        "contiguous one"
    )
    return joined((guards.where, Outcome(description, slow=guards.slow)) for guards in planned)


def _plan_guards(allocator: Allocator, op: ir.Operation) -> _Guards:
    kernel, where = allocator.kernel, position(op)
    faulty = faulty_in_statement(kernel, tma_overhang.RULE, where)
    alike = [each for each in faulty if each.name == op.name]
    slow = slow_in_loop(
        [each for each in alike if tma_overhang.sure_overhang(each, kernel)],
        "threads make this copy if it overhangs",
        "pad the array to a whole number of blocks",
    )
    copies = []
    for each in alike:
        copy, buffer = _lowered(each, kernel), tma.smem_buffer(each, kernel)
        transforms = {buffer: copy.transforms or buffer.transforms or Transforms()}
        move = ThreadCopy(each, allocator, transforms.__getitem__)
        copies.append((each, move, overhang.unproven_bounds(each, copy, kernel)))
    return _Guards(copies, where, slow)


def _keep_for_inside(op: ir.Operation, bounds: list[overhang.Bound]) -> None:
    """Leaves `op` in the branch for a box that overhangs, and a clone in the other."""
    if tma.MUST_CLIP in op.attributes:
        del op.attributes[tma.MUST_CLIP]
    with ir.InsertionPoint(op), op.location:
        inside = true = emit.splat(emit.integer(1), 1)
        for axis, last in bounds:
            start = tma.gmem_starts(op)[axis]
            for predicate, limit in ((arith.CmpIPredicate.sge, 0), (arith.CmpIPredicate.sle, last)):
                if limit is not None:
                    holds = arith.cmpi(predicate, start, emit.splat(start.type, limit))
                    inside = arith.andi(inside, holds)
        with emit.when(inside):
            emit.clone(op, {}).attributes[_GUARDED] = ir.UnitAttr.get()
        with emit.when(arith.xori(inside, true)):
            ir.InsertionPoint.current.insert(op.detach_from_parent())


REWRITE = Rewrite("mosaic-mend-copies", tma_overhang.RULE, _guard, erases_others=True)
# It goes with every pass that rewrites.
AFTER_OTHERS = dataclasses.replace(
    REWRITE, rule=dataclasses.replace(tma_overhang.RULE, check=tma_overhang.once_rewritten)
)
