"""Replaces the commits, and makes ordinary barriers of those that order the tensor cores.

No `wgmma` can signal a barrier, so each thread waits for its MMAs and then arrives. A barrier on
which a warpgroup only learns of its own MMAs is not needed at all. Its MMAs run on until the next
commit, or until a wait on the barrier of the latest one:

    mma 0   commit A
    mma 1   commit B   ->  wait_group 1
            wait A
            wait B     ->  wait_group 0
"""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signals
from mosaic_passes.ir.buffers import CUSTOM_PRIMITIVE, INITIALIZE_BARRIER, SLICE_SMEM, WARP_MAP
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import (
    attribute_value,
    enclosing,
    integer_attribute,
    uses,
    walk,
)
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import smem_pointer
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.retarget.from_tcgen05.marks import Marks
from mosaic_passes.rewrites.retarget.from_tcgen05.scope import (
    COMMIT,
    is_wait,
    named,
    require_whole_warpgroups,
    runs_in_whole_warpgroups,
    warpgroups_at,
)
from mosaic_passes.rewrites.retarget.from_tcgen05.skeleton import is_pure

_ORDERS, _ARRIVE = "orders_tensor_core", "mosaic_gpu.arrive"
# Stands for the MMAs before the latest commit to a private barrier.
_COMMITTED = "committed"


class Barriers:
    """Creating one only plans."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        commits = [(op, signals.barriers_of(op)) for op in kernel.ops(COMMIT)]
        ordering = [op for op in kernel.ops(INITIALIZE_BARRIER) if attribute_value(op, _ORDERS)]
        groups = set(map(signals.barriers_of, ordering))
        for op, group in commits:
            if not enclosing(op, WARP_MAP):
                require_whole_warpgroups(kernel, op)
            if group is not None and group not in groups:
                raise Declined(f"the barrier of {named(op)} does not have {_ORDERS}")
        for op, group in signals.arrivals(kernel):
            if group in groups and not op.name.startswith("mosaic_gpu."):
                raise Declined(f"inline code arrives on a barrier with {_ORDERS}")
        users = {group: _users(kernel, group) for group in groups if group is not None}
        private = {group: ops for group, ops in users.items() if _is_private(kernel, ops)}
        self._commits = [(op, group in private) for op, group in commits]
        self._waits = [op for ops in private.values() for op in ops if is_wait(op)]
        # Such as those that let the first wait pass.
        self._arrivals = [op for ops in private.values() for op in ops if op.name == _ARRIVE]

    def apply(self, marks: Marks) -> None:
        root = self._kernel.root
        if any(is_private for _, is_private in self._commits):
            with ir.InsertionPoint.at_block_begin(root.regions[0].blocks[0]):
                self._latest = memref.alloca(ir.MemRefType.get([], emit.integer(32)), [], [])
                memref.store(emit.i32(0), self._latest, [])
        for op in self._arrivals:
            op.erase()
        for op in self._waits:
            with ir.InsertionPoint(op), op.location:
                latest = memref.load(self._latest, [])
                with emit.when(
                    arith.cmpi(arith.CmpIPredicate.eq, latest, _address(op.operands[0]))
                ):
                    marks.wait([_COMMITTED])
                # A warp waits only for its own rows.
                emit.warpgroup_barrier()
            op.erase()
        for op, is_private in self._commits:
            predicate = op.operands[1] if len(op.operands) > 1 else None
            with ir.InsertionPoint(op), op.location, emit.when(predicate):
                self._commit(marks, op, is_private)
            op.erase()
        for op in walk(root):
            _make_ordinary(op)

    def _commit(self, marks: Marks, commit: ir.Operation, is_private: bool) -> None:
        if is_private:
            marks.wait([_COMMITTED])
            memref.store(_address(commit.operands[0]), self._latest, [])
            marks.start([_COMMITTED], groups=0)
            return
        # A warp cannot wait alone.
        warps = enclosing(commit, WARP_MAP)
        with ir.InsertionPoint(warps) if warps else ir.InsertionPoint.current:
            marks.wait()
        mosaic_gpu.arrive(commit.operands[0], False)


def _users(kernel: Kernel, group: int) -> list[ir.Operation]:
    """The ops that do more with the barriers at that offset than to compute their addresses."""
    slices = (op for op in kernel.ops(SLICE_SMEM) if integer_attribute(op, "offset") == group)
    pending, found = [op.result for op in slices], dict[ir.Operation, None]()
    while pending:
        for op, number in uses(pending.pop()):
            if op.name.startswith(("llvm.", "builtin.")) and is_pure(op):
                pending += op.results
            elif op.name == WARP_MAP:
                pending.append(op.regions[0].blocks[0].arguments[number])
            elif op.name != INITIALIZE_BARRIER:
                found[op] = None
    return list(found)


def _is_private(kernel: Kernel, users: list[ir.Operation]) -> bool:
    return (
        any(op.name == COMMIT for op in users)
        and all(op.name in (COMMIT, _ARRIVE) or is_wait(op) for op in users)
        and not any(enclosing(op, WARP_MAP, CUSTOM_PRIMITIVE) for op in users)
        and all(runs_in_whole_warpgroups(kernel, op) for op in users)
        and len({number for op in users for number in warpgroups_at(kernel, op)}) == 1
    )


def _address(barrier: ir.Value) -> ir.Value:
    if isinstance(barrier.type, ir.MemRefType):
        barrier = builtin.unrealized_conversion_cast([smem_pointer()], [barrier])
    is_number = barrier.type == emit.integer(32)
    return barrier if is_number else llvm.ptrtoint(emit.integer(32), barrier)


def _make_ordinary(op: ir.Operation) -> None:
    """JAX then has every thread arrive, and expects as many."""
    if op.name.startswith("mosaic_gpu.") and _ORDERS in op.attributes:
        op.attributes[_ORDERS] = ir.BoolAttr.get(False)
    arguments = (value for region in op.regions for block in region for value in block.arguments)
    for value in (*op.operands, *op.results, *arguments):
        if isinstance(old := value.type, ir.MemRefType) and _ORDERS in str(old.element_type):
            plain = mosaic_gpu.BarrierType.get()
            value.set_type(ir.MemRefType.get(old.shape, plain, old.layout, old.memory_space))
