"""A copy of a kernel's control flow, with some of its ops and the scalars that lead to them."""

from collections.abc import Iterable, Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.arithmetic import SHUFFLE
from mosaic_passes.ir import buffers, views
from mosaic_passes.ir.ops import ancestors, owner
from mosaic_passes.ir.vectors import PASSING_ON, is_vector
from mosaic_passes.rewrites.common import emit

# How the names begin of the ops on numbers, and of those on addresses.
_ON_NUMBERS = ("arith.", "gpu.thread_id", "gpu.block_", "gpu.grid_dim", "gpu.cluster_", SHUFFLE)
_ON_ADDRESSES = (
    *(*views.VIEW_OPS, buffers.SLICE_SMEM, buffers.SLICE_TMEM, "mosaic_gpu.assume_multiple"),
    *("builtin.", "llvm.getelementptr", "llvm.extractvalue", "llvm.ptrtoint", "llvm.inttoptr"),
    *("llvm.mlir.", "llvm.add", "llvm.mul", "nvvm.elect.sync"),
)


def is_pure(op: ir.Operation) -> bool:
    return op.name.startswith((*_ON_NUMBERS, *_ON_ADDRESSES))


class Skeleton:
    """Creating one only plans. The threads that run the copy also run `prologue` itself."""

    def __init__(self, targets: Sequence[ir.Operation], prologue: Sequence[ir.Operation]) -> None:
        # An op whose result the copy needs, and which it cannot repeat.
        self.obstacle: ir.Operation | None = None
        self._needed: set[ir.Operation] = set()
        self._targets, self._copies = set(targets), dict[ir.Operation, ir.Operation]()
        self._values: dict[ir.Value, ir.Value] = {}
        shared = {op for op in prologue if not op.name.startswith(_ON_NUMBERS)}
        launch, pending = prologue[0].parent, list(targets)
        while pending:
            op = pending.pop()
            if op in self._needed or op in shared or launch not in list(ancestors(op))[1:]:
                continue
            self._needed.add(op)
            is_nest = op.name.startswith("scf.") and op.name in PASSING_ON
            is_copied = op in self._targets or is_pure(op) or op.name.startswith("scf.")
            if not is_copied or (is_pure(op) and any(map(is_vector, op.operands))):
                self.obstacle = self.obstacle or op
            blocks = (block for region in op.regions for block in region if is_nest)
            pending += (block.operations[len(block.operations) - 1].operation for block in blocks)
            pending += (*map(owner, _scalars(op.operands)), *list(ancestors(op))[1:2])

    def emit(self, block: ir.Block) -> dict[ir.Operation, ir.Operation]:
        """Returns the copy of each target."""
        for op in [each.operation for each in block if each.operation in self._needed]:
            operands = [self._values.get(value, value) for value in _scalars(op.operands)]
            if op.name.startswith("scf."):
                copy = self._without_vectors(op, operands)
            else:
                copy = self._copies[op] = emit.clone(op, dict(enumerate(operands)))
            self._values.update(zip(_scalars(op.results), copy.results, strict=False))
        return self._copies

    def _without_vectors(self, op: ir.Operation, operands: list[ir.Value]) -> ir.Operation:
        types = [value.type for value in _scalars(op.results)]
        attributes = {name: op.attributes[name] for name in op.attributes}
        copy = ir.Operation.create(
            op.name, types, operands, attributes, regions=len(op.regions), loc=op.location
        )
        for old, new in zip(op.regions, copy.regions, strict=True):
            for block in old:
                arguments = _scalars(block.arguments)
                inner = new.blocks.append(*(value.type for value in arguments))
                self._values.update(zip(arguments, inner.arguments, strict=True))
                with ir.InsertionPoint(inner):
                    self.emit(block)
        return copy


def _scalars(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if not is_vector(value)]
