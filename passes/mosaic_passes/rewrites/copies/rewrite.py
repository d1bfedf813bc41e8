"""`mosaic-mend-copies`: the cheapest way that makes the copies of one buffer legal."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.analysis.tiling import sure_transforms
from mosaic_passes.core.capture_record import SWIZZLE
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.buffers import COPY_DATA, SMEM_COPY, TMA_COPIES, Access, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_smem, position, strides_of, string_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.batches import (
    faulty_in_statement,
    first_of_each,
    plan_and_allocate,
)
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    Outcome,
    Rewrite,
    WithPeers,
    joined,
    require_unentangled,
    slow_in_loop,
)
from mosaic_passes.rewrites.copies import any_row, boxes, tmem_sources
from mosaic_passes.rewrites.copies.by_threads import ThreadCopy
from mosaic_passes.rewrites.fit import foresight
from mosaic_passes.rewrites.fit.groups import sharing_a_swizzle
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


# It takes one copy of each statement that it is to mend.
_Way = Callable[[Rule, Iterable[ir.Operation], Kernel], Outcome]


def mending(rule: Rule, way: _Way | None = None) -> WithPeers:
    """Takes along the peers that are mended in the same way, by default the cheapest."""

    def mend(op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation]) -> Outcome:
        own = way or _way_for(rule, op, kernel)
        if own in (_wait_longer, _give_tiles):
            return own(rule, [op], kernel)
        # Tiles belong to a buffer, and one statement may copy many.
        key = (lambda each: tma.smem_buffer(each, kernel)) if own is _untile else position
        copies = (each for each in itertools.chain([op], peers) if each.name != cp_async.WAIT)
        firsts = first_of_each(copies, key)
        alike = (each for each in firsts if way or _way_for(rule, each, kernel) is own)
        return own(rule, _independent(rule, alike, kernel, own is _untile), kernel)

    return WithPeers(mend)


def _way_for(rule: Rule, op: ir.Operation, kernel: Kernel) -> _Way:
    if op.name == cp_async.WAIT:
        return _wait_longer
    if _end_to_tile(kernel, rule, position(op)):
        return _give_tiles
    buffer = tma.smem_buffer(op, kernel)
    if rule not in (*_LEFT_OVER, cp_async.RULE) and _is_better_untiled(op, buffer, kernel):
        return _untile
    alike = faulty_in_statement(kernel, rule, position(op))
    if rule.name == tma_box.RULE.name and all(piece for _, piece in _pieces(alike, kernel)):
        return _split
    return _fit_first if _unsettled_mma(alike, kernel) else by_threads


def _independent(
    rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel, is_alone: bool
) -> Iterator[ir.Operation]:
    """Mending a copy settles the transforms of its buffers, by which the next is to be judged."""
    settled: set[Buffer] = set()
    for op in ops:
        alike = [op] if is_alone else faulty_in_statement(kernel, rule, position(op))
        open_ = [end for end in _ends_of(alike, kernel) if not end.pins]
        if settled.isdisjoint(open_):
            for end in open_:
                settled.update(sharing_a_swizzle(kernel, end)[0], entangled_with(kernel, end))
            yield op


@derived
def _end_to_tile(kernel: Kernel, rule: Rule, where: Position) -> tuple[Buffer, Transforms] | None:
    ends = _ends_of(faulty_in_statement(kernel, rule, where), kernel)
    return next(((end, tiles) for end in ends if (tiles := tmem_sources.tiles_to_give(end))), None)


def _give_tiles(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
    [op] = ops
    found = _end_to_tile(kernel, rule, position(op))
    assert found
    end, tiles = found
    require_unentangled(kernel, end)
    tmem_sources.leave_odd_copies_to_threads(end, tiles)
    _pin(end, tiles)
    return Outcome(f"gave {end} {tiles}, for its copy to TMEM")


def _untile(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
    places = {tma.smem_buffer(op, kernel): position(op) for op in ops}
    for buffer in places:
        _pin(buffer, Transforms())
        for access in (each for each in buffer.accesses if tma.REFUSED in each.op.attributes):
            del access.op.attributes[tma.REFUSED]
    return joined(
        (where, Outcome(f"kept {buffer} untiled, so that TMA can copy any part of its array"))
        for buffer, where in places.items()
    )


def _pieces(ops: list[ir.Operation], kernel: Kernel) -> list[tuple[Access, list[int]]]:
    accesses = (_access_of(op, tma.smem_buffer(op, kernel)) for op in ops)
    return [(access, boxes.piece_of(access, kernel)) for access in accesses]


def _split(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
    statements = {where: faulty_in_statement(kernel, rule, where) for where in map(position, ops)}
    planned = {where: _pieces(alike, kernel) for where, alike in statements.items()}
    for buffer in _ends_of(list(itertools.chain(*statements.values())), kernel):
        _pin(buffer, Transforms())
    counts = {where: [boxes.split(*each) for each in pieces] for where, pieces in planned.items()}
    return joined((at, Outcome(f"split the copy into {each[0]}")) for at, each in counts.items())


def _fit_first(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
    mmas = (_unsettled_mma(faulty_in_statement(kernel, rule, position(op)), kernel) for op in ops)
    first, *peers = (mma.op for mma in mmas if mma)
    return fit(first, kernel, peers)


def _wait_longer(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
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


class _Moves(NamedTuple):
    """For the copies of one statement."""

    moves: list[ThreadCopy]
    transforms: dict[Buffer, Transforms]
    where: Position
    outcome: Outcome


def by_threads(rule: Rule, ops: Iterable[ir.Operation], kernel: Kernel) -> Outcome:
    planned = plan_and_allocate(ops, kernel, functools.partial(_plan_moves, rule))
    chosen = {buffer: each for plan, _ in planned for buffer, each in plan.transforms.items()}
    for buffer, transforms in chosen.items():
        if not buffer.pins and not transforms.swizzle:
            _relax(buffer)
    for move in (move for plan, _ in planned for move in plan.moves):
        move.apply()
    return joined((p.where, dataclasses.replace(p.outcome, cost=cost)) for p, cost in planned)


def _plan_moves(rule: Rule, op: ir.Operation, allocator: Allocator) -> _Moves:
    kernel = allocator.kernel
    first, *_ = ops = faulty_in_statement(kernel, rule, position(op))
    finding, chosen = rule.check(first, kernel), dict[Buffer, Transforms]()
    assert finding

    def transforms_of(buffer: Buffer) -> Transforms:
        if buffer not in chosen:
            chosen[buffer] = _lasting_transforms(buffer, kernel)
        return chosen[buffer]

    if any(SWIZZLE in each.attributes for each in ops):
        raise Declined("the copy states a swizzle that its buffer does not have")
    moves = [ThreadCopy(each, allocator, transforms_of) for each in ops]
    if first.name == SMEM_COPY:
        outcome = Outcome("had threads copy the operand into its own buffer")
    else:
        slow = slow_in_loop(ops, "threads make this copy", _advice(rule, finding))
        outcome = Outcome(f"had threads make the copy, because {finding.message}", slow=slow)
    return _Moves(moves, chosen, position(op), outcome)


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


@derived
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


@derived
def _mmas_of(buffer: Buffer) -> list[Mma]:
    return [mma for access in buffer.accesses if (mma := Mma.of(access.op))]


def _access_of(op: ir.Operation, buffer: Buffer) -> Access:
    return next(access for access in buffer.accesses if access.op == op)


def _rewrite(name: str, rule: Rule) -> Rewrite:
    return Rewrite(name, rule, mending(rule), erases_others=True)


# Until it has run, a fitted buffer has views that are no whole tiles.
FINISH_FITTING = _rewrite("mosaic-fit-mma", _IN_FITTED)
REWRITES = (
    _rewrite("mosaic-fit-mma", _IN_UNFITTED),
    *(_rewrite(_NAME, rule) for rule in (*_RULES, *_FORESEEN, *_PARTICULAR)),
)
