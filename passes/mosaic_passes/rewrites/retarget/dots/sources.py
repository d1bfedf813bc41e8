"""Finds the memory that a value was only loaded from, and whether that still holds it."""

import dataclasses
from collections.abc import Iterable, Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis.reductions import scratch_bytes
from mosaic_passes.ir import buffers, vectors, views
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMA, WGMMA
from mosaic_passes.ir.ops import (
    LOOPS,
    ancestors,
    attribute_value,
    enclosing,
    integers_attribute,
    is_smem,
    precedes,
    producer,
    walk,
)
from mosaic_passes.ir.vectors import CONTRACT, TRANSPOSE
from mosaic_passes.rewrites.common import emit

PROXY_FENCE = "fence.proxy.async.shared::cta;"
_KEEPING_VALUES = TRANSPOSE, vectors.LAYOUT_CAST
# By these, a warpgroup tells no other that it is done with a buffer.
_SILENT = (
    *(*vectors.ARITHMETIC, "vector.", "scf.", "memref.", *views.VIEW_OPS, *vectors.MOVES),
    *(vectors.IOTA, vectors.LAYOUT_CAST, buffers.VECTOR_LOAD, buffers.VECTOR_STORE, MMA, WGMMA),
    *("mosaic_gpu.optimization_barrier", "mosaic_gpu.wait", buffers.SLICE_SMEM, CONTRACT),
    *("gpu.thread_id", "gpu.block_id", "builtin.unrealized_conversion_cast"),
)


@dataclasses.dataclass(frozen=True)
class Source:
    load: ir.Operation
    # The slices and transposes on the way from the load to the value.
    moves: tuple[ir.Operation, ...] = ()

    @classmethod
    def of(cls, value: ir.Value) -> "Source | None":
        op = producer(value)
        if op is None:
            return None
        if op.name == buffers.VECTOR_LOAD:
            space = op.operands[0].type.memory_space
            return cls(op) if space is None or is_smem(op.operands[0].type) else None
        is_part = op.name in (vectors.SLICE, vectors.EXTRACT) and len(op.operands) == 1
        if not (is_part or op.name in _KEEPING_VALUES):
            return None
        inner = cls.of(op.operands[0])
        return inner and cls(inner.load, (*inner.moves, op))

    @property
    def memory(self) -> ir.Value:
        return self.load.operands[0]

    def view(self) -> ir.Value:
        """Emits the memref that holds the value. Transposes come last, and as one."""
        view, order = self.memory, list(range(self.memory.type.rank))
        for op in self.moves:
            if op.name == TRANSPOSE:
                order = [order[dim] for dim in integers_attribute(op, "permutation")]
            elif op.name != vectors.LAYOUT_CAST:
                index = integers_attribute(op, "static_position")
                starts = dict(zip(order, index or integers_attribute(op, "offsets"), strict=False))
                sizes = dict(zip(order, [*[1] * len(index), *op.result.type.shape], strict=True))
                dims, dropped, kept = sorted(order), order[: len(index)], order[len(index) :]
                view = emit.subview(
                    view, [starts.get(d, 0) for d in dims], [sizes[d] for d in dims], dropped
                )
                order = [sorted(kept).index(dim) for dim in kept]
        return view if order == sorted(order) else emit.transpose(view, order)

    def is_intact_at(self, user: ir.Operation, kernel: Kernel) -> bool:
        """Whether it is in this block's SMEM, where nothing can overwrite it before `user`."""
        if not is_smem(self.memory.type) or _is_remote(self.memory):
            return False
        buffer = kernel.buffer(self.memory)
        if not (buffer.slices and buffer.is_traced):
            return False
        writers = _writers(kernel, buffer.offset, buffer.end)
        is_alone = kernel.warpgroups == 1 and set(kernel.cluster or [0]) == {1}
        between = _between(self.load, user, kernel)
        return not any(op in writers or (not is_alone and _may_signal(op)) for op in between)

    def is_written_by_threads(self, kernel: Kernel) -> bool:
        """The tensor cores see such data only after a proxy fence."""
        buffer = kernel.buffer(self.memory)
        return _do_threads_write(kernel, buffer.offset, buffer.end)


def untransposed(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """The value before any transposes, and the one permutation that they amount to."""
    order = list(range(value.type.rank))
    while (op := producer(value)) and op.name == TRANSPOSE:
        permutation = integers_attribute(op, "permutation")
        value, order = op.operands[0], [permutation[dim] for dim in order]
    return value, order


def fence_before_refill(values: Iterable[ir.Value], kernel: Kernel) -> None:
    """Keeps a pipeline's next copy behind the loads that `values` come from, as an MMA would."""
    pending, seen = list(values), set[ir.Operation]()
    while pending:
        op = producer(pending.pop())
        if op is None or op in seen:
            continue
        seen.add(op)
        if op.name == buffers.VECTOR_LOAD and is_smem(op.operands[0].type):
            copies = (a.op for a in kernel.buffer(op.operands[0]).accesses if _is_tma_load(a.op))
            if any(enclosing(copy, *LOOPS) or precedes(op, copy) for copy in copies):
                emit.ptx(PROXY_FENCE)
                return
        elif op.name.startswith((*vectors.ARITHMETIC, *vectors.MOVES, *_KEEPING_VALUES)):
            pending += filter(vectors.is_vector, op.operands)


def _is_remote(view: ir.Value) -> bool:
    op = producer(view)
    if op is None or op.name not in views.VIEW_OPS:
        return False
    return op.name == views.CLUSTER_REF or _is_remote(op.operands[0])


def _is_tma_load(op: ir.Operation) -> bool:
    return op.name == buffers.ASYNC_LOAD and any("barrier" in str(v.type) for v in op.operands)


def _may_signal(op: ir.Operation) -> bool:
    return not op.name.startswith(_SILENT) or "atomic_type" in op.attributes


@derived
def _writes(kernel: Kernel, start: int, end: int) -> list[ir.Operation]:
    """To these bytes of SMEM. The buffers of successive scopes ask for the same ones."""
    others = (b for b in kernel.buffers(buffers.SLICE_SMEM) if b.offset < end and start < b.end)
    return [access.op for other in others for access in other.accesses if access.may_write]


@derived
def _do_threads_write(kernel: Kernel, start: int, end: int) -> bool:
    return not all(map(_is_tma_load, _writes(kernel, start, end)))


@derived
def _writers(kernel: Kernel, start: int, end: int) -> set[ir.Operation]:
    """Once its scope has ended, other buffers and the scratch of reductions may take its bytes."""
    found = {op for op in _writes(kernel, start, end) if op.name != "memref.load"}
    for op in kernel.reductions:
        offset = attribute_value(op, "offset") or 0
        if offset < end and start < offset + scratch_bytes(op):
            found.add(op)
    # These reach SMEM by addresses of their own.
    return found | set(kernel.ops(buffers.INITIALIZE_BARRIER, buffers.TMEM_ALLOC))


@derived
def _numbered(kernel: Kernel, block: ir.Block) -> tuple[list[ir.Operation], dict[object, int]]:
    ops = [each.operation for each in block]
    return ops, {op: number for number, op in enumerate(ops)}


def _between(first: ir.Operation, last: ir.Operation, kernel: Kernel) -> Iterator[ir.Operation]:
    """The ops that may run after `first` and before `last`, which takes its result."""
    path = list(ancestors(last))
    outermost = next(op for op in path if op.block == first.block)
    path = path[: path.index(outermost) + 1]
    for step in reversed(path):
        ops, numbers = _numbered(kernel, step.block)
        begin = numbers[first] + 1 if step == outermost else 0
        is_repeated = step.name in LOOPS
        for op in ops[begin : numbers[step] + is_repeated]:
            yield from walk(op)
        if is_repeated:
            return
