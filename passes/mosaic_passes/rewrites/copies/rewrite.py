"""`mosaic-mend-copies`: the cheapest way that makes the copies of one buffer legal."""

import dataclasses
import functools

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.analysis.tiling import sure_transforms
from mosaic_passes.core.capture_record import SWIZZLE
from mosaic_passes.ir.buffers import COPY_DATA, SMEM_COPY, TMA_COPIES, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_smem, position, strides_of, string_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    Outcome,
    Rewrite,
    require_unentangled,
    slow_in_loop,
)
from mosaic_passes.rewrites.copies import any_row, boxes, tmem_sources
from mosaic_passes.rewrites.copies.by_threads import ThreadCopy
from mosaic_passes.rewrites.fit import foresight
from mosaic_passes.rewrites.fit.planner import fit, transforms_for
from mosaic_passes.rules.copies import (
    cp_async,
    tma_address,
    tma_alignment,
    tma_box,
    tma_contiguity,
    tma_gather,
    tma_ignored_start,
    tma_types,
)
from mosaic_passes.rules.descriptions import TmaSmemView
from mosaic_passes.rules.rule import Finding, Rule

_NAME = "mosaic-mend-copies"
_RULES = tuple(
    module.RULE
    for module in (
        cp_async,
        tma_gather,
        tma_alignment,
        tma_address,
        tma_box,
        tma_contiguity,
        tma_ignored_start,
        tma_types,
    )
)


def _left_to_threads(op: ir.Operation, kernel: Kernel) -> Finding | None:
    """What `mosaic-fit-mma` has left for this rewrite."""
    if op.name == SMEM_COPY and all(is_smem(value.type) for value in op.operands):
        return Finding("JAX has no copy within SMEM", is_refused=True)
    if tma.BY_THREADS in op.attributes:
        return Finding(string_attribute(op, tma.BY_THREADS), is_refused=True)
    return None


def _once_inferred(rule: Rule, op: ir.Operation, kernel: Kernel) -> Finding | None:
    """The rules judge a copy only by transforms that its buffer states."""
    if not (copy := tma.tma_copy(op, kernel)) or copy.transforms is not None:
        return None
    buffer = tma.smem_buffer(op, kernel)
    if buffer.pins or _mmas_of(buffer) or (chosen := sure_transforms(buffer, kernel)) is None:
        return None
    copy = tma.transformed(kernel, copy, chosen)
    return tma_box.check_copy(copy) if rule is tma_box.RULE else tma_alignment.check_copy(copy)


def _copies_of(kernel: Kernel, *, pinned: bool) -> list[ir.Operation]:
    ops = filter(tma.is_for_threads, kernel.ops(*TMA_COPIES, SMEM_COPY))
    return [op for op in ops if bool(tma.smem_buffer(op, kernel).pins) == pinned]


_LEFT_OVER = _IN_FITTED, _IN_UNFITTED = tuple(
    dataclasses.replace(
        tma_alignment.RULE,
        candidates=functools.partial(_copies_of, pinned=pinned),
        check=_left_to_threads,
        follows=(),
    )
    for pinned in (True, False)
)
_FORESEEN = tuple(
    dataclasses.replace(
        rule,
        candidates=lambda kernel: kernel.ops(*TMA_COPIES),
        check=functools.partial(_once_inferred, rule),
    )
    for rule in (tma_alignment.RULE, tma_box.RULE)
)


def _refused(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if tma.REFUSED in op.attributes and tma.uses_tma(op):
        return Finding("JAX refuses it in the transforms that it chooses", is_refused=True)
    return None


_REFUSED = dataclasses.replace(_FORESEEN[0], check=_refused, follows=())
_PARTICULAR = any_row.FORESEEN, tmem_sources.FORESEEN, _REFUSED


def _alike(rule: Rule, op: ir.Operation, kernel: Kernel) -> list[ir.Operation]:
    ops = rule.candidates(kernel)
    return [each for each in ops if position(each) == position(op) and rule.check(each, kernel)]


def by_threads(rule: Rule, op: ir.Operation, kernel: Kernel) -> Outcome:
    """For all the copies of `op`'s statement that break `rule`."""
    return _by_threads(_alike(rule, op, kernel), rule, kernel)


def _mend(rule: Rule, op: ir.Operation, kernel: Kernel) -> Outcome:
    if op.name == cp_async.WAIT:
        return _wait_longer(kernel)
    alike = _alike(rule, op, kernel)
    for end in _ends_of(alike, kernel):
        if tiles := tmem_sources.tiles_to_give(end):
            require_unentangled(kernel, end)
            tmem_sources.leave_odd_copies_to_threads(end, tiles)
            _pin(end, tiles)
            return Outcome(f"gave {end} {tiles}, for its copy to TMEM")
    buffer = tma.smem_buffer(op, kernel)
    if rule not in (*_LEFT_OVER, cp_async.RULE) and _is_better_untiled(op, buffer, kernel):
        _pin(buffer, Transforms())
        for access in (each for each in buffer.accesses if tma.REFUSED in each.op.attributes):
            del access.op.attributes[tma.REFUSED]
        return Outcome(f"kept {buffer} untiled, so that TMA can copy any part of its array")
    if rule.name == tma_box.RULE.name:
        accesses = [_access_of(each, tma.smem_buffer(each, kernel)) for each in alike]
        pieces = [boxes.piece_of(access, kernel) for access in accesses]
        if all(pieces):
            for each in dict.fromkeys(tma.smem_buffer(each, kernel) for each in alike):
                _pin(each, Transforms())
            counts = list(map(boxes.split, accesses, pieces))
            return Outcome(f"split the copy into {counts[0]}")
    if mma := _unsettled_mma(alike, kernel):
        return fit(mma.op, kernel)
    return _by_threads(alike, rule, kernel)


def _wait_longer(kernel: Kernel) -> Outcome:
    for wait in cp_async.early_waits(kernel):
        wait.attributes["n"] = wait.attributes[cp_async.SAFE_GROUPS]
        del wait.attributes[cp_async.SAFE_GROUPS]
    return Outcome("had the pipeline's waits allow for its delay_release")


def _unsettled_mma(ops: list[ir.Operation], kernel: Kernel) -> Mma | None:
    """One that takes an end of these copies, and whose operands can keep no swizzle as they are.

    JAX might have found one. But threads must know it, so the operands have to be laid out anew.
    """
    for buffer in filter(_mmas_of, _ends_of(ops, kernel)):
        if _has_unfitted_mma(buffer, kernel):
            return None
        try:
            transforms_for(kernel, buffer)
        except Declined:
            return _mmas_of(buffer)[0]
    return None


def _ends_of(ops: list[ir.Operation], kernel: Kernel) -> list[Buffer]:
    """Those in SMEM."""
    ends = (end for op in ops for end in list(op.operands)[:2] if is_smem(end.type))
    return list(dict.fromkeys(map(kernel.buffer, ends)))


def _by_threads(ops: list[ir.Operation], rule: Rule, kernel: Kernel) -> Outcome:
    first, allocator = ops[0], Allocator(kernel)
    finding, chosen = rule.check(first, kernel), dict[Buffer, Transforms]()
    assert finding

    def transforms_of(buffer: Buffer) -> Transforms:
        if buffer not in chosen:
            chosen[buffer] = _lasting_transforms(buffer, kernel)
        return chosen[buffer]

    if any(SWIZZLE in op.attributes for op in ops):
        raise Declined("the copy states a swizzle that its buffer does not have")
    moves = [ThreadCopy(op, allocator, transforms_of) for op in ops]
    allocator.require_fit()
    outcome = Outcome(f"had threads make the copy, because {finding.message}", allocator.commit())
    if first.name == SMEM_COPY:
        outcome = Outcome("had threads copy the operand into its own buffer")
    elif slow := slow_in_loop(ops, "threads make this copy", _advice(rule, finding)):
        outcome = dataclasses.replace(outcome, slow=slow)
    for buffer, transforms in chosen.items():
        if not buffer.pins and not transforms.swizzle:
            _relax(buffer)
    for move in moves:
        move.apply()
    return outcome


def _advice(rule: Rule, finding: Finding) -> str:
    if rule not in _LEFT_OVER:
        return finding.help or finding.hint or rule.help
    return (
        "give the operand a shape that needs no padding, and copy it from rows that start at known "
        "multiples of 16 bytes; pl.multiple_of states that of a dynamic start"
    )


def _lasting_transforms(buffer: Buffer, kernel: Kernel) -> Transforms:
    """The copy's code holds the buffer to them, so its MMAs have to be fitted first."""
    if _has_unfitted_mma(buffer, kernel):
        raise Declined(f"an MMA that cannot be fitted uses {buffer}")
    if _mmas_of(buffer):
        return transforms_for(kernel, buffer)
    is_settled = buffer.pins or sure_transforms(buffer, kernel) == Transforms()
    twins = () if is_settled else entangled_with(kernel, buffer)
    if any(set(twin.pinned) - {Transforms()} for twin in twins):
        require_unentangled(kernel, buffer)
    return buffer.transforms or Transforms()


def _has_unfitted_mma(buffer: Buffer, kernel: Kernel) -> bool:
    return any(foresight.has_stated_fault(mma.op, kernel) for mma in _mmas_of(buffer))


def _is_better_untiled(op: ir.Operation, buffer: Buffer, kernel: Kernel) -> bool:
    """Whether tiles that nothing needs are all that stands in TMA's way."""
    is_needed = _mmas_of(buffer) or any(
        access.is_opaque or access.op.name == COPY_DATA for access in buffer.accesses
    )
    transforms = buffer.transforms or sure_transforms(buffer, kernel)
    is_tiled = transforms.tiling if transforms else tma.REFUSED in op.attributes
    if is_needed or not is_tiled or not buffer.slices or any(entangled_with(kernel, buffer)):
        return False
    copy = tma.tma_copy(op, kernel)
    if copy is None:
        return tma.REFUSED not in op.attributes and not tma_gather.RULE.check(op, kernel)
    # The rules leave a multicast's view to JAX, which would refuse it a second time.
    view = tma.smem_view(op).type
    if tma.REFUSED in op.attributes and tma_contiguity.check_view(
        TmaSmemView(view.shape, strides_of(view))
    ):
        return False
    return not tma_alignment.check_copy(tma.transformed(kernel, copy, Transforms()))


def _pin(buffer: Buffer, transforms: Transforms) -> None:
    if set(buffer.pinned) - {transforms}:
        buffer.repin(transforms)
    for root in () if buffer.pins else buffer.roots:
        emit.wrap_uses(root, functools.partial(emit.with_transforms, transforms=transforms))
    _relax(buffer)


def _relax(buffer: Buffer) -> None:
    """An optimized access would need inference to choose the buffer's swizzle."""
    for access in buffer.accesses:
        emit.drop_optimized(access.op)


def _mmas_of(buffer: Buffer) -> list[Mma]:
    return [mma for access in buffer.accesses if (mma := Mma.of(access.op))]


def _access_of(op: ir.Operation, buffer: Buffer) -> Access:
    return next(access for access in buffer.accesses if access.op == op)


def _rewrite(name: str, rule: Rule) -> Rewrite:
    return Rewrite(name, rule, functools.partial(_mend, rule), erases_others=True)


# Until it has run, a fitted buffer has views that are no whole tiles.
FINISH_FITTING = _rewrite("mosaic-fit-mma", _IN_FITTED)
REWRITES = (
    _rewrite("mosaic-fit-mma", _IN_UNFITTED),
    *(_rewrite(_NAME, rule) for rule in (*_RULES, *_FORESEEN, *_PARTICULAR)),
)
