"""Has a whole warpgroup do what one warp of a `warp_map` did, since `wgmma` needs four warps.

What the other warps did must still run beside it, so a new warpgroup takes that on:

    before    warpgroup 0   | warp 0 copies, warp 1 multiplies |  reads the result
    after     warpgroup 0   | multiplies                       |  reads the result
              warpgroup 1   | warp 0 copies                    |

The new one goes through the same loops and branches, and meets the old one at both ends of the map.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from mosaic_passes.analysis import signals
from mosaic_passes.analysis.arithmetic import THREAD_ID
from mosaic_passes.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from mosaic_passes.ir import buffers, dialect
from mosaic_passes.ir.buffers import WARP_MAP
from mosaic_passes.ir.kernel import Kernel, axis_of
from mosaic_passes.ir.ops import (
    BRANCHES,
    INLINE_PTX,
    ancestors,
    enclosing,
    is_tmem,
    operand_group,
    owner,
    ptx_of,
    uses,
    walk,
)
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome
from mosaic_passes.rewrites.retarget.from_tcgen05 import scope
from mosaic_passes.rewrites.retarget.from_tcgen05.cells import two_way_branch
from mosaic_passes.rewrites.retarget.from_tcgen05.skeleton import Skeleton, is_pure
from mosaic_passes.rewrites.retarget.rebuilding import rebuild

# These mean the same whether a warp or a warpgroup runs them.
_FOR_ANY_TEAM = (
    *(*scope.ACCESSES, scope.COMMIT, dialect.EXPECT, buffers.ASYNC_LOAD),
    *("mosaic_gpu.arrive", "mosaic_gpu.async_prefetch", "nvvm.tcgen05.fence", "memref.load"),
)
_BLOCK_BARRIER, _THREADS_GROUP = "gpu.barrier", 4
# JAX takes the named barriers from the first on, one for each warpgroup.
_LAST_BARRIER = 15
# With more, a thread has under 128 registers.
_MOST_WARPGROUPS = 4
# On the ops to erase, so that their clones can be told too.
_NEEDLESS = "mosaic_opt.needless"


class _Map(NamedTuple):
    op: ir.Operation
    # The warp that uses TMEM.
    warp: int
    # What only that warp does, and what only the others do.
    own: list[ir.Operation]
    others: list[ir.Operation]
    needs_helper: bool


def maps_with_tmem(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in kernel.ops(WARP_MAP) if any(is_tmem(v.type) for v in op.operands)]


def widen(kernel: Kernel) -> Outcome:
    maps = [_read(kernel, op) for op in maps_with_tmem(kernel)]
    _require_own_phases(kernel, maps)
    shared = [each for each in maps if each.needs_helper]
    description = f"made a whole warpgroup do the work of warp {maps[0].warp} of the warp_map"
    if shared:
        _add_helpers(kernel, shared)
        description += ", and added a warpgroup for that of its other warps"
    for each in maps:
        _inline(each)
    return Outcome(description)


def _read(kernel: Kernel, op: ir.Operation) -> _Map:
    inside = [each for each in walk(op)[1:] if not (is_pure(each) or each.name.startswith("scf."))]
    runners = [(each, scope.warps_at(kernel, each)) for each in inside]
    on_tmem = [(each, warps) for each, warps in runners if each.name in scope.ACCESSES]
    if len(issuers := {warp for _, warps in on_tmem for warp in warps}) > 1:
        raise _declined(on_tmem[0][0], "it is not known to be the only warp that uses TMEM there")
    warp = min(issuers, default=0)
    for each, warps in runners:
        if warp in warps and not _suits_any_team(each):
            raise _declined(op, f"it also runs {scope.named(each)}")
    own = [each for each, warps in runners if warps <= {warp}]
    others = [each for each, warps in runners if warp not in warps]
    return _Map(op, warp, own, others, needs_helper=len(own) < len(runners))


def _suits_any_team(op: ir.Operation) -> bool:
    if op.name == "memref.store":
        return _is_local(op.operands[1])
    is_fence = op.name == INLINE_PTX and ptx_of(op).lstrip().startswith(("fence.", "tcgen05.fence"))
    return is_fence or scope.is_wait(op) or op.name in _FOR_ANY_TEAM


def _is_local(memref: ir.Value) -> bool:
    return owner(buffers.root_of(memref)).name == "memref.alloca"


def _declined(op: ir.Operation, why: str) -> Declined:
    return Declined(f"a warpgroup cannot take the place of one warp in {scope.named(op)}: {why}")


def _require_own_phases(kernel: Kernel, maps: list[_Map]) -> None:
    """Each thread counts the phases of a barrier that it has waited for."""
    ops = [each.op for each in maps]
    waiters: dict[tuple[int, int, int], set[str]] = {}
    for op, group in signals.waits(kernel):
        around = enclosing(op, WARP_MAP)
        for number, warp in itertools.product(
            scope.warpgroups_at(kernel, op), scope.warps_at(kernel, op)
        ):
            role = "stays"
            if around is not None and around in ops:
                role = "widens" if warp == maps[ops.index(around)].warp else "moves"
            if role == "widens":
                # The other warps of the warpgroup count along from now on.
                for other in range(WARPGROUP_THREADS // WARP_THREADS):
                    waiters.setdefault((group, number, other), set()).add(f"widens {warp}")
            else:
                waiters.setdefault((group, number, warp), set()).add(role)
    for roles in waiters.values():
        if len(roles - {"moves"}) > 1 or roles == {"moves", "stays"}:
            raise _declined(ops[0], "a barrier is waited on both there and in other warps")


def _add_helpers(kernel: Kernel, maps: list[_Map]) -> None:
    body, count = kernel.root.regions[0].blocks[0], kernel.warpgroups or 1
    numbers = [number for each in maps for number in scope.warpgroups_at(kernel, each.op)]
    helped = range(min(numbers), max(numbers) + 1)
    *ops, end = (each.operation for each in body)
    meetings = [op for op in walk(kernel.root) if _is_for_all_threads(op)]
    # The barriers are ready after the first of those.
    first = next((n + 1 for n, op in enumerate(ops) if op.name == _BLOCK_BARRIER), 0)
    rest = ops[first:]
    targets = [op for op in meetings if not set(ancestors(op)).isdisjoint(rest)]
    if count + len(helped) > _MOST_WARPGROUPS or not first or _counts_on_block_size(kernel):
        raise _declined(maps[0].op, "the block has no room for another warpgroup")
    for op in (op for each in maps for op in each.others):
        # A thread can wait only for the groups of copies that it has committed itself.
        if op.name == buffers.ASYNC_STORE or "_group" in _text(op):
            raise _declined(maps[0].op, f"{scope.named(op)} cannot move to another warp")
    skeleton = Skeleton([*targets, *(each.op for each in maps)], ops[:first])
    if obstacle := skeleton.obstacle:
        raise _declined(maps[0].op, f"its other warps depend on {scope.named(obstacle)}")

    shift = (count - helped.start) * WARPGROUP_THREADS
    _resize_block(kernel.root, (count + len(helped)) * WARPGROUP_THREADS)
    with ir.InsertionPoint(end):
        is_old = Index(emit.warpgroup_index()).is_below(count)
        old, new = (region.blocks[0] for region in two_way_branch(is_old).regions)
    _mark(own := [op for each in maps for op in each.own])
    with ir.InsertionPoint.at_block_begin(new):
        copies = skeleton.emit(body)
    for op in own:
        del op.attributes[_NEEDLESS]
    _map_threads(new.owner.operation, lambda thread: thread + -shift)
    last = old.operations[0].operation
    for op in rest:
        op.move_before(last)
    for each in maps:
        for op, less in ((each.op, 0), (copies[each.op], shift // WARPGROUP_THREADS)):
            for point in (ir.InsertionPoint(op), ir.InsertionPoint.after(op)):
                with point:
                    number = arith.subi(emit.i32(_LAST_BARRIER + less), emit.warpgroup_index())
                    emit.ptx(f"bar.sync $0, {2 * WARPGROUP_THREADS};", number, convergent=True)
        _leave_to_others(copies[each.op], each.warp)


def _counts_on_block_size(kernel: Kernel) -> bool:
    """As it does if it shares out the registers, or writes a profile."""
    texts = map(_text, walk(kernel.root))
    return any(word in text for text in texts for word in ("setmaxnreg", "setmaxregister", "clock"))


def _is_for_all_threads(op: ir.Operation) -> bool:
    return any(word in _text(op) for word in (_BLOCK_BARRIER, "barrier.cluster", "nvvm.cluster."))


def _text(op: ir.Operation) -> str:
    return ptx_of(op) if op.name == INLINE_PTX else op.name


def _resize_block(launch: ir.Operation, threads: int) -> None:
    with ir.InsertionPoint(launch):
        [number] = operand_group(launch, _THREADS_GROUP)
        launch.operands[number] = dialect.constant(ir.IndexType.get(), threads)


def _leave_to_others(warp_map: ir.Operation, warp: int) -> None:
    _sweep(warp_map)
    body = warp_map.regions[0].blocks[0]
    ops = [each.operation for each in body]
    with ir.InsertionPoint(body):
        own = Index(emit.thread_in_warpgroup()) // WARP_THREADS
        branch = emit.branch(arith.cmpi(arith.CmpIPredicate.ne, own.value, emit.i32(warp)))
    with ir.InsertionPoint(branch.then_block):
        end = scf.YieldOp([])
    for op in ops:
        op.move_before(end.operation)
    used = [bool(uses(argument)) for argument in body.arguments]
    for number in reversed([number for number, is_used in enumerate(used) if not is_used]):
        body.erase_argument(number)
    rebuild(warp_map, list(itertools.compress(warp_map.operands, used)), [])


def _inline(each: _Map) -> None:
    op, body = each.op, each.op.regions[0].blocks[0]
    _mark(each.others)
    _sweep(op)

    def in_its_warp(thread: Index) -> Index:
        first = thread // WARPGROUP_THREADS * WARPGROUP_THREADS + each.warp * WARP_THREADS
        return first + thread % WARP_THREADS

    _map_threads(op, in_its_warp)
    for argument, operand in zip(body.arguments, op.operands, strict=True):
        argument.replace_all_uses_with(operand)
    with ir.InsertionPoint(op), op.location:
        emit.warpgroup_barrier()
        for inner in list(body):
            inner.move_before(op)
        emit.warpgroup_barrier()
    op.erase()


def _mark(ops: list[ir.Operation]) -> None:
    for op in ops:
        op.attributes[_NEEDLESS] = ir.UnitAttr.get()


def _sweep(within: ir.Operation) -> None:
    """Erases the marked ops, and those that only served them."""
    for op in reversed(walk(within)[1:]):
        is_empty = op.name in (*BRANCHES, "scf.for") and all(
            len(block.operations) == 1 for region in op.regions for block in region
        )
        if (_NEEDLESS in op.attributes or is_pure(op) or is_empty) and not any(
            map(uses, op.results)
        ):
            op.erase()


def _map_threads(within: ir.Operation, mapped: Callable[[Index], Index]) -> None:
    for op in walk(within):
        if op.name == THREAD_ID and axis_of(op) == 0:
            emit.wrap_uses(
                op.result,
                lambda x: arith.index_cast(x.type, mapped(Index(emit.to_i32(x))).value),
            )
