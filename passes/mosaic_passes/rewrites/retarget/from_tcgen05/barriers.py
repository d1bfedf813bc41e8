"""Makes ordinary barriers of those that order the tensor cores, and arrivals of the commits.

No `wgmma` can signal a barrier, so each thread waits for its MMAs and then arrives. If only its own
warpgroup waits on the barrier, nobody can tell when that happens. The arrival is then owed until
that wait or the next commit, and the MMAs run on meanwhile:

    mma 0   commit A
    mma 1   commit B   wait_group 1, arrive A
            wait A
            wait B     wait_group 0, arrive B
"""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signals
from mosaic_passes.ir.buffers import CUSTOM_PRIMITIVE, INITIALIZE_BARRIER, WARP_MAP
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import INLINE_PTX, attribute_value, enclosing, ptx_of, walk
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import smem_pointer
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.retarget.from_tcgen05.marks import Marks
from mosaic_passes.rewrites.retarget.from_tcgen05.scope import (
    COMMIT,
    is_wait,
    named,
    require_whole_warpgroups,
    warpgroups_at,
)

_ORDERS = "orders_tensor_core"
# Stands for the MMAs before the latest commit.
_COMMITTED = "committed"
# No barrier has this address.
_NOTHING = -1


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
        # Elsewhere the wgmmas become `mma`, which has finished when it returns.
        runs_on = kernel.target and kernel.target.mma_family == "wgmma"
        waits = _waits(kernel) if runs_on else None
        own = {
            group
            for group in {group for _, group in commits} - {None}
            if waits is not None and self._is_private(group, [*commits, *waits])
        }
        self._commits = [(op, group in own) for op, group in commits]
        self._waits = [op for op, group in waits or () if group in own]

    def _is_private(self, group: int | None, uses: list[tuple[ir.Operation, int | None]]) -> bool:
        ops = [op for op, each in uses if each == group]
        return (
            all(op.name == COMMIT or is_wait(op) for op in ops)
            and not any(enclosing(op, WARP_MAP, CUSTOM_PRIMITIVE) for op in ops)
            and len({number for op in ops for number in warpgroups_at(self._kernel, op)}) == 1
        )

    def apply(self, marks: Marks) -> None:
        root = self._kernel.root
        if any(is_owed for _, is_owed in self._commits):
            with ir.InsertionPoint.at_block_begin(root.regions[0].blocks[0]):
                self._owed = memref.alloca(ir.MemRefType.get([], emit.integer(32)), [], [])
                memref.store(emit.i32(_NOTHING), self._owed, [])
        for op in self._waits:
            with ir.InsertionPoint(op), op.location:
                self._pay(marks, arith.CmpIPredicate.eq, _address(op.operands[0]))
        for op, is_owed in self._commits:
            predicate = op.operands[1] if len(op.operands) > 1 else None
            with ir.InsertionPoint(op), op.location, emit.when(predicate):
                self._commit(marks, op, is_owed)
            op.erase()
        for op in walk(root):
            _make_ordinary(op)

    def _commit(self, marks: Marks, commit: ir.Operation, is_owed: bool) -> None:
        if is_owed:
            self._pay(marks, arith.CmpIPredicate.ne, emit.i32(_NOTHING))
            memref.store(_address(commit.operands[0]), self._owed, [])
            marks.start([_COMMITTED], groups=0)
            return
        # A warp cannot wait alone.
        warps = enclosing(commit, WARP_MAP)
        with ir.InsertionPoint(warps) if warps else ir.InsertionPoint.current:
            marks.wait()
        mosaic_gpu.arrive(commit.operands[0], False)

    def _pay(self, marks: Marks, relation: arith.CmpIPredicate, address: ir.Value) -> None:
        """Arrives, if the barrier that is owed an arrival stands so to `address`."""
        owed = memref.load(self._owed, [])
        with emit.when(arith.cmpi(relation, owed, address)):
            marks.wait([_COMMITTED])
            emit.ptx("mbarrier.arrive.release.cta.shared::cta.b64 _, [$0];", owed)
            memref.store(emit.i32(_NOTHING), self._owed, [])


def _waits(kernel: Kernel) -> list[tuple[ir.Operation, int | None]] | None:
    """With the tests. None if the barrier of one cannot be told."""
    names = [name for name in kernel.op_names if "mbarrier" in name and "wait" in name]
    inline = (op for op in kernel.ops(INLINE_PTX) if "_wait" in ptx_of(op))
    ops = [
        *kernel.ops(*{*names, *signals.WAITS}),
        *(op for op in inline if "mbarrier" in ptx_of(op)),
    ]
    found = [(op, signals.group_of(op.operands[0]) if op.operands else None) for op in ops]
    return None if any(group is None for _, group in found) else found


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
    for value in (*op.results, *arguments):
        if isinstance(old := value.type, ir.MemRefType) and _ORDERS in str(old.element_type):
            plain = mosaic_gpu.BarrierType.get()
            value.set_type(ir.MemRefType.get(old.shape, plain, old.layout, old.memory_space))
