"""Follows a kernel's data, to find which dimensions are one axis."""

from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.analysis.registers import IOTA, LAYOUT_CAST
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir import buffers
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_smem, is_tmem, walk
from mosaic_passes.ir.views import View
from mosaic_passes.rewrites.common.junk import may_borrow
from mosaic_passes.rewrites.fit_mma.axes import Axis, Partition
from mosaic_passes.rewrites.fit_mma.data_flow import CONTROL_FLOW, RESHAPES
from mosaic_passes.rewrites.fit_mma.vector_ops import (
    BROADCASTS,
    CONCAT,
    LOADS,
    MULTI_REDUCTION,
    OPTIMIZATION_BARRIER,
    REDUCTION,
    SHAPE_CAST,
    SLICE,
    STORES,
    is_dead,
    is_elementwise,
    is_flattened_to_reduce,
    is_splat,
    is_vector,
    transferred,
)

_NEUTRAL = {"scf.yield", "scf.condition", IOTA, REDUCTION, "mosaic_gpu.print_layout"}
_Dimension = tuple[ir.Value | Buffer, int]


class Ties:
    def __init__(self, kernel: Kernel, mmas: list[Mma]) -> None:
        self._kernel = kernel
        self._dimensions: Partition[_Dimension] = Partition()
        # The values that layout inference must give one register layout.
        self.layouts: Partition[ir.Value] = Partition()
        self._notes: list[tuple[_Dimension, str, object]] = []
        self._axes: dict[_Dimension, Axis] = {}
        # The SMEM buffers that grow with their axes. Transfers to any other are masked.
        self.operands = {kernel.buffer(m.operand(n)) for m in mmas for n in m.smem_operands}
        self.ops = [op for op in walk(kernel.root) if not is_dead(op)]
        self.vectors = [v for op in self.ops for v in _defined_by(op) if is_vector(v)]
        inside = set(self.vectors)
        used = dict.fromkeys(v for op in self.ops for v in op.operands if is_vector(v))
        outside = [value for value in used if value not in inside]
        # The canonicalizer hoists constants out of the kernel.
        self.hoisted = list(filter(is_splat, outside))
        self.vectors += self.hoisted
        self._block(set(outside) - set(self.hoisted), "the values come from outside the kernel")
        for mma in mmas:
            self._tie_mma(mma)
        multiplying = {mma.op for mma in mmas}
        for op in self.ops:
            if op not in multiplying and not _is_inside_primitive(op):
                self._tie(op)
        for dimension, field, value in self._notes:
            axis = self._axis(dimension)
            setattr(axis, field, getattr(axis, field) or value)

    def axis(self, value: ir.Value, dim: int) -> Axis:
        """Of a vector, or of a view whose buffer grows with it."""
        return self._axis(self._key(value, dim))

    def buffer_axis(self, buffer: Buffer, dim: int) -> Axis:
        return self._axis((buffer, dim))

    def view(self, value: ir.Value) -> View:
        return self._kernel.buffer(value).views[value]

    def spans(self, value: ir.Value, dim: int) -> bool:
        """Whether a view has all that the kernel uses of this dimension of its buffer."""
        buffer, view = self._kernel.buffer(value), self.view(value)
        return view.is_traced and value.type.shape[dim] == used_size(buffer, view.dims[dim])

    def _key(self, value: ir.Value, dim: int) -> _Dimension:
        if not is_vector(value) and self.spans(value, dim):
            return self._kernel.buffer(value), self.view(value).dims[dim]
        return value, dim

    def _axis(self, dimension: _Dimension) -> Axis:
        root = self._dimensions.find(dimension)
        if root not in self._axes:
            owner, dim = root
            size = used_size(owner, dim) if isinstance(owner, Buffer) else owner.type.shape[dim]
            self._axes[root] = Axis(size)
        return self._axes[root]

    def _join(self, *dimensions: tuple[ir.Value, int]) -> None:
        self._dimensions.join(*(self._key(value, dim) for value, dim in dimensions))

    def _note(self, value: ir.Value, dim: int, field: str, note: object) -> None:
        self._notes.append((self._key(value, dim), field, note))

    def _block(self, values: Iterable[ir.Value], why: str) -> None:
        for value in values:
            for dim in range(value.type.rank):
                self._note(value, dim, "blocker", why)

    def _same(self, values: Iterable[ir.Value], same_layout: bool = True) -> None:
        vectors = list(filter(is_vector, values))
        for dim in range(vectors[0].type.rank if vectors else 0):
            self._join(*((value, dim) for value in vectors))
        # A splat converts to any layout.
        if same_layout and (tied := [value for value in vectors if not is_splat(value)]):
            self.layouts.join(*tied)

    def _tie(self, op: ir.Operation) -> None:
        vectors = [value for value in (*op.operands, *op.results) if is_vector(value)]
        if op.name in CONTROL_FLOW:
            for values in CONTROL_FLOW[op.name](op):
                self._same(values)
        elif op.name in (*LOADS, *STORES):
            self._tie_transfer(op)
        elif not vectors or op.name in _NEUTRAL:
            return
        elif op.name == OPTIMIZATION_BARRIER:
            for pair in zip(op.operands, op.results, strict=True):
                self._same(pair)
        elif is_elementwise(op):
            self._same(vectors, same_layout=op.name != LAYOUT_CAST)
        elif op.name in (SLICE, CONCAT):
            self._tie_part(op, vectors)
        elif op.name in RESHAPES:
            self._tie_reshape(op)
        else:
            self._block(vectors, f"{op.name} takes the values, and may rely on their shape")

    def _tie_part(self, op: ir.Operation, vectors: list[ir.Value]) -> None:
        self.layouts.join(*vectors)
        for dim in range(op.result.type.rank):
            if len({value.type.shape[dim] for value in vectors}) == 1:
                self._join(*((value, dim) for value in vectors))
                continue
            # The parts of a value keep their place if its padding comes last.
            for value in vectors:
                is_whole = op.name == SLICE and value == op.operands[0]
                field = "in_order_because" if is_whole else "blocker"
                self._note(value, dim, field, "the values are sliced or joined along it")

    def _tie_reshape(self, op: ir.Operation) -> None:
        source, result = op.operands[0], op.result
        if not is_vector(source) or is_flattened_to_reduce(op):
            return
        if op.name in BROADCASTS and result.type.rank > 2 and not is_splat(source):
            why = "the values are broadcast to more than two dimensions, which no MMA layout allows"
            self._block((source, result), why)
            return
        pairs = RESHAPES[op.name](op, source.type.shape, result.type.shape)
        if pairs is None:
            self._block((source, result), "the values are reshaped")
            return
        pairs = list(pairs)
        if op.name == SHAPE_CAST:
            for value, side in ((source, 0), (result, 1)):
                for dim in set(range(value.type.rank)) - {pair[side] for pair in pairs}:
                    self._note(value, dim, "blocker", "the values are reshaped")
        for before, after in pairs:
            if source.type.shape[before] == result.type.shape[after]:
                self._join((source, before), (result, after))
            else:
                self._note(source, before, "blocker", "the values are broadcast along it")
        if op.name == MULTI_REDUCTION:
            self._same((op.operands[1], result))

    def _tie_transfer(self, op: ir.Operation) -> None:
        vector, memref = transferred(op)
        buffer, rank = self._kernel.buffer(memref), vector.type.rank
        if "reduce" in op.attributes:
            self._block(op.results, "a load from TMEM reduces as it loads")
            return
        if not (is_tmem(memref.type) or buffer in self.operands):
            return
        for dim in range(rank):
            if self.spans(memref, dim):
                self._join((vector, dim), (memref, dim))
            else:
                self._note(vector, dim, "blocker", f"the values go to or from a part of {buffer}")
        self._note_order(memref)

    def _note_order(self, memref: ir.Value) -> None:
        buffer = self._kernel.buffer(memref)
        if is_smem(memref.type):
            for dim in range(buffer.type.rank):
                self._notes.append(((buffer, dim), "in_order_because", f"{buffer} has it too"))
        elif not self.spans(memref, 1):
            self._notes.append(((buffer, 1), "in_order_because", f"{buffer} is sliced along it"))
            self._notes.append(((buffer, 0), "has_column_slices", True))

    def _tie_mma(self, mma: Mma) -> None:
        accumulator, lhs, rhs = map(mma.operand, (ACCUMULATOR, LHS, RHS))
        product = mma.product
        self._same((accumulator, *mma.op.results))
        self._join((accumulator, 0), (lhs, 0))
        if not product.collective:
            self._join((accumulator, 1), (rhs, 1))
        if product.sparse:
            self._note(lhs, 1, "blocker", "the sparse metadata would need padding too")
        else:
            self._join((lhs, 1), (rhs, 0))
        self._note(rhs, 0, "in_order_because", "another MMA sums over it")
        if product.sparse or product.scales:
            side = "sparse metadata" if product.sparse else "scales"
            self._note(rhs, 0, "blocker", f"the {side} would need padding along K too")
        # Junk rows and columns may come from beside an operand in SMEM, but zeros cannot.
        exact = [(lhs, 1), (rhs, 0), (accumulator, 0), (accumulator, 1)]
        for value, dim in exact + [(lhs, 0)] * is_tmem(lhs.type):
            if not is_vector(value) and not self.spans(value, dim):
                why = (
                    f"the MMA takes a part of {self._kernel.buffer(value)}, with no room beside it"
                )
                self._note(value, dim, "blocker", why)
        for value, dim in ((lhs, 0), (rhs, 1)):
            if is_smem(value.type) and (view := self.view(value)).is_traced:
                buffer = self._kernel.buffer(value)
                if not may_borrow(buffer, view, view.dims[dim]):
                    why = f"the MMA takes a part of {buffer}, and the next is written by itself"
                    self._note(value, dim, "blocker", why)
        for value in (accumulator, lhs, rhs):
            if not is_vector(value):
                self._note_order(value)


@derived
def used_size(buffer: Buffer, dim: int) -> int:
    """The size of a dimension. Of TMEM's rows, only those count that every access has."""
    if is_tmem(buffer.type) and dim == 0 and buffer.is_traced:
        extents = {access.view.extents[0] for access in buffer.accesses}
        if len(extents) == 1 and not (rows := extents.pop()).dynamic:
            return rows.size
    return buffer.type.shape[dim]


def _defined_by(op: ir.Operation) -> list[ir.Value]:
    arguments = [a for region in op.regions for block in region for a in block.arguments]
    return [*op.results, *arguments]


def _is_inside_primitive(op: ir.Operation) -> bool:
    outer = op.parent
    while outer is not None and outer.name != buffers.CUSTOM_PRIMITIVE:
        outer = outer.parent
    return outer is not None
