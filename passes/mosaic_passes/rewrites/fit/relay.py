"""The slow way for an operand in SMEM that cannot grow where it is, or lies in the wrong order.

The author's buffer stays as it is. Before the MMA, threads copy the view into a buffer that only
that MMA uses, and which the planner is then free to pad:

    author's view --threads--> relay --MMA--> accumulator

The relay is free again once the MMA has ended, so such MMAs do not overlap. For a collective MMA,
the first block of the pair fills the relays of both.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, gpu, llvm, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.runners import groups_that_run
from mosaic_passes.hardware.product import OPERAND_NAMES, RHS
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.buffers import SMEM_COPY, TMA_COPIES, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import is_transposed, position, size_in_bytes
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.addressing import smem_pointer
from mosaic_passes.rewrites.common.allocator import Allocator, Block
from mosaic_passes.rewrites.common.batches import first_of_each, plan_and_allocate
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome, joined, slow_in_loop
from mosaic_passes.rewrites.common.team import Team
from mosaic_passes.rewrites.fit.buffers.smem import require_paddable

# On an MMA: the wait that frees its relays is in place.
_AWAITED = "mosaic_opt.awaited"
_BARRIER_BYTES = 8
_WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], 0; @!p bra W; }"


def troublesome(mmas: list[Mma], kernel: Kernel) -> tuple[Mma, int, str] | None:
    """Of MMAs that could not be fitted: the operand that is likeliest to be the cause, and why."""
    operands = [
        (mma, number, kernel.buffer(mma.operand(number)))
        for mma in mmas
        for number in mma.smem_operands
    ]
    operands = [each for each in operands if not _is_relay(each[2])]
    for mma, number, buffer in operands:
        if why := _why_it_cannot_grow(buffer, kernel):
            return mma, number, why
    for mma, number, buffer in operands:
        if sorted(mma.operand(number).type.shape) != sorted(buffer.type.shape[-2:]):
            return mma, number, f"it is a part of {buffer}, with no room beside it"
    users = ((mma, n, b, {a.op for a in b.accesses if Mma.of(a.op)}) for mma, n, b in operands)
    shared = (each[:3] for each in users if len({Mma(op).product for op in each[3]}) > 1)
    return next(((mma, n, f"unlike MMAs share {buffer}") for mma, n, buffer in shared), None)


def _is_relay(buffer: Buffer) -> bool:
    return any(a.op.name == SMEM_COPY and a.may_write for a in buffer.accesses)


@derived
def _why_it_cannot_grow(buffer: Buffer, kernel: Kernel) -> str | None:
    try:
        require_paddable(kernel, buffer)
    except Declined as reason:
        return str(reason)
    views = (a.view for a in buffer.accesses if a.op.name not in (*TMA_COPIES, SMEM_COPY))
    if all(tiles.is_whole_tiles(buffer, view, min(SWIZZLES), may_grow=True) for view in views):
        return None
    return f"a view of {buffer} is not known to start and end at the edge of a tile"


class Request(NamedTuple):
    """For an operand of `first`, and of the MMAs that an unrolled loop makes of its statement."""

    first: Mma
    number: int
    why: str
    avoided_by: str
    # The type to which the copy widens.
    element: ir.Type | None = None


class _Relay(NamedTuple):
    request: Request
    mmas: list[Mma]
    teams: list[int]
    type_: ir.MemRefType
    block: Block
    alias_id: int
    barriers: Block | None


def relay(requests: Iterable[Request], kernel: Kernel) -> Outcome:
    """Declines only for the first. Each statement gets one relay at a time."""
    firsts = first_of_each(requests, lambda request: _statement(request.first))
    planned = plan_and_allocate(firsts, kernel, _plan)
    outcomes = [(position(r.request.first.op), _outcome(r, cost, kernel)) for r, cost in planned]
    for each, _ in planned:
        _apply(each)
    return joined(outcomes)


def _statement(mma: Mma) -> Hashable:
    return mma.op.name, position(mma.op), mma.product


@derived
def _by_statement(kernel: Kernel) -> dict[Hashable, list[Mma]]:
    found: dict[Hashable, list[Mma]] = {}
    for mma in map(Mma, kernel.ops(*MMAS)):
        found.setdefault(_statement(mma), []).append(mma)
    return found


def _plan(request: Request, allocator: Allocator) -> _Relay:
    (first, number, *_, element), kernel = request, allocator.kernel
    if element and first.product.collective:
        raise Declined("the operands of a collective MMA are not widened")
    team = Team.of(first.op)
    mmas = [
        mma
        for mma in _by_statement(kernel)[_statement(first)]
        if Team.of(mma.op) == team and not _is_relay(kernel.buffer(mma.operand(number)))
    ]
    teams = sorted({n for mma in mmas for n in groups_that_run(kernel, mma.op, team.threads)}) or [
        0
    ]
    like = first.operand(number).type
    # K is the contiguous dimension, which suits every type.
    matrix = like.shape[::-1] if number == RHS else like.shape
    type_ = emit.smem_type([len(teams), *matrix], element or like.element_type)
    block, alias_id = allocator.reserve(size_in_bytes(type_)), allocator.new_alias_id()
    needs_barriers = first.is_tcgen05 and any(_AWAITED not in mma.op.attributes for mma in mmas)
    barriers = allocator.reserve(len(teams) * _BARRIER_BYTES) if needs_barriers else None
    return _Relay(request, mmas, teams, type_, block, alias_id, barriers)


def _apply(planned: _Relay) -> None:
    request, mmas, teams, type_, block, alias_id, barriers = planned
    number, team, matrix = request.number, Team.of(request.first.op), type_.shape[1:]
    for mma in mmas:
        op = mma.op
        with ir.InsertionPoint(op), op.location:
            slot = _slot(team, teams)
            whole = mosaic_gpu.slice_smem(type_, block.offset, alias_id=alias_id)
            start = arith.index_cast(ir.IndexType.get(), slot.value) if teams[1:] else 0
            view = emit.subview(whole, [start, 0, 0], [1, *matrix], drop=[0])
            view = emit.transpose(view, (1, 0)) if number == RHS else view
            barrier = _barrier(barriers.offset, len(teams), slot) if barriers else None
            with _one_at_a_time(mma, team, barrier):
                copy = memref.CopyOp(mma.operand(number), view)
        if mma.product.collective:
            copy.attributes["collective"] = ir.BoolAttr.get(True)
        op.operands[number] = view


def _outcome(planned: _Relay, cost: Cost, kernel: Kernel) -> Outcome:
    (first, number, why, avoided_by, element), mmas = planned.request, planned.mmas
    source, like = kernel.buffer(first.operand(number)), first.operand(number).type
    name, turned = OPERAND_NAMES[number], is_transposed(like) != (number == RHS)
    how = "widened" if element else "transposed" if turned else "copied"
    slow = slow_in_loop(
        [mma.op for mma in mmas], f"threads copy the {name} before this MMA", avoided_by
    )
    return Outcome(
        f"{how} the {name} from {source} into a buffer of its own: {why}", cost, slow=slow
    )


def _slot(team: Team, teams: list[int]) -> Index:
    """The place of the running team among `teams`."""
    number = Index(emit.to_i32(gpu.thread_id(gpu.Dimension.x))) // team.threads
    return number.select([sum(each < n for each in teams) for n in range(teams[-1] + 1)])


@contextlib.contextmanager
def _one_at_a_time(mma: Mma, team: Team, pointer: ir.Value | None) -> Iterator[None]:
    """Around a copy into a relay. The barrier is made anew each time, so that no phase is kept."""
    op = mma.op
    is_awaited = _AWAITED in op.attributes
    op.attributes[_AWAITED] = ir.UnitAttr.get()
    if is_awaited or pointer is None:
        if not is_awaited:
            emit.ptx("wgmma.wait_group.sync.aligned 0;", convergent=True)
        yield
        return
    address, is_first = llvm.ptrtoint(emit.integer(32), pointer), team.is_first_thread()
    emit.ptx("mbarrier.init.shared::cta.b64 [$0], 1;", address, predicate=is_first)
    yield
    blocks = 1 + mma.product.collective
    commit = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    with ir.InsertionPoint.after(op):
        with emit.when(emit.is_leader_of_pair() if mma.product.collective else None):
            emit.ptx(commit, address, predicate=team.is_issuer())
            emit.ptx(_WAIT, address)
        team.synchronize()
        emit.ptx("mbarrier.inval.shared::cta.b64 [$0];", address, predicate=is_first)


def _barrier(offset: int, count: int, slot: Index) -> ir.Value:
    type_, i64 = emit.smem_type([count], mosaic_gpu.BarrierType.get(True)), emit.integer(64)
    sizes = llvm.ArrayType.get(i64, 1)
    layout = llvm.StructType.get_literal([smem_pointer(), smem_pointer(), i64, sizes, sizes])
    descriptor = builtin.unrealized_conversion_cast(
        [layout], [mosaic_gpu.slice_smem(type_, offset)]
    )
    base = llvm.ptrtoint(emit.integer(32), llvm.extractvalue(smem_pointer(), descriptor, [1]))
    first = Index(arith.trunci(emit.integer(32), llvm.extractvalue(i64, descriptor, [2])))
    return llvm.inttoptr(smem_pointer(), (Index(base) + (first + slot) * _BARRIER_BYTES).value)
