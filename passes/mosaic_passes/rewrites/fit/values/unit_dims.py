"""Makes vectors of the matrices of one row or one column, before any value is padded.

`keepdims=True` gives such matrices, and so does a bias or a scale. No tiled layout suits them, so
each broadcast would be a trip through SMEM. A vector is broadcast within each thread.
"""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_passes.ir import vectors
from mosaic_passes.ir.buffers import (
    CUSTOM_PRIMITIVE,
    LOAD_TMEM,
    STORE_TMEM,
    VECTOR_LOAD,
    VECTOR_STORE,
)
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMAS
from mosaic_passes.ir.ops import ancestors, enclosing, integer_attribute, owner, uses, walk
from mosaic_passes.ir.vectors import Vector, is_vector, vectors_of
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rewrites.fit.axes import Partition

_DIMS = "broadcast_dimensions"
_RESHAPING = vectors.BROADCAST_IN_DIM, vectors.SHAPE_CAST
_NEED_MATRICES = (*MMAS, LOAD_TMEM, STORE_TMEM, vectors.LAYOUT_CAST)
# They stay as they are, with the new types.
_ANY_RANK = (*vectors.ARITHMETIC, *vectors.PASSING_ON, *vectors.TERMINATORS, vectors.SHAPE_CAST)


class _Line(NamedTuple):
    """Matrices that are computed from one another, element by element."""

    values: list[Vector]
    # The dimension that stays.
    dim: int

    @property
    def ops(self) -> list[ir.Operation]:
        users = (user for value in self.values for user, _ in uses(value))
        return list(dict.fromkeys((*map(owner, self.values), *users)))


def drop(kernel: Kernel) -> bool:
    """Returns whether that changed anything."""
    if not _has_work(kernel):
        return False
    for line in list(_lines(kernel)):
        if _can_drop(line, kernel):
            _make_vectors(line, kernel)
    for op in walk(kernel.root):
        if op.name in _RESHAPING and op.operands[0].type == op.result.type:
            emit.replace(op, op.operands[0])
    return True


@derived
def _has_work(kernel: Kernel) -> bool:
    return any(_can_drop(line, kernel) for line in _lines(kernel))


def _can_drop(line: _Line, kernel: Kernel) -> bool:
    return _is_worth_it(line, kernel) and _is_free(line, kernel)


def _lines(kernel: Kernel) -> Iterator[_Line]:
    alike: Partition[Vector] = Partition()
    found: dict[Vector, None] = {}
    for op in walk(kernel.root):
        if op.name in vectors.PASSING_ON:
            sets = vectors.PASSING_ON[op.name](op)
        elif op.name.startswith((*vectors.ARITHMETIC, vectors.LAYOUT_CAST)):
            sets = [tuple(vectors_of(op))]
        else:
            sets = [(result,) for result in op.results]
        for values in sets:
            if values and _has_unit_dim(values[0]) and not enclosing(op, CUSTOM_PRIMITIVE):
                alike.join(*values)
                found.update(dict.fromkeys(values))
    groups = collections.defaultdict(list)
    for value in found:
        groups[alike.find(value)].append(value)
    return (_Line(values, int(values[0].type.shape[1] > 1)) for values in groups.values())


def _has_unit_dim(value: ir.Value) -> bool:
    return is_vector(value) and value.type.rank == 2 and 1 in value.type.shape


def _is_worth_it(line: _Line, kernel: Kernel) -> bool:
    """JAX itself merges two broadcasts, and removes the load that Pallas makes for a store."""
    names = {op.name for op in line.ops}
    users = {user.name for value in line.values for user, _ in uses(value)}
    if vectors.BROADCAST_IN_DIM in users:
        return names != {vectors.BROADCAST_IN_DIM}
    is_reshaped = vectors.SHAPE_CAST in names or not all(
        _takes_vectors(op, line, kernel) for op in line.ops
    )
    return VECTOR_STORE in users and not is_reshaped


def _is_free(line: _Line, kernel: Kernel) -> bool:
    """An M or an N of one grows with its MMA."""
    for op in line.ops:
        if kernel.root not in ancestors(op) or op.name in _NEED_MATRICES:
            return False
        if op.name in (VECTOR_LOAD, VECTOR_STORE):
            buffer = kernel.buffer(vectors.transferred(op)[1])
            if not buffer.accessed_by.isdisjoint(MMAS):
                return False
    return True


def _takes_vectors(op: ir.Operation, line: _Line, kernel: Kernel) -> bool:
    if op.name in (VECTOR_LOAD, VECTOR_STORE):
        return not any(each.tiling for each in kernel.buffer(vectors.transferred(op)[1]).pinned)
    if op.name == vectors.BROADCAST_IN_DIM:
        size, dims = line.values[0].type.shape[line.dim], list(vectors.broadcast_dims(op))
        adds_the_unit = dims == [line.dim] and op.operands[0].type.shape == [size]
        return adds_the_unit or op.result not in line.values
    if op.name == vectors.IOTA:
        return integer_attribute(op, "dimension") == line.dim
    if op.name == vectors.CONSTANT:
        return ir.DenseElementsAttr(op.attributes["value"]).is_splat
    if op.name == vectors.BROADCAST:
        return not is_vector(op.operands[0])
    return op.name.startswith(_ANY_RANK)


def _make_vectors(line: _Line, kernel: Kernel) -> None:
    ops = [(op, _takes_vectors(op, line, kernel)) for op in line.ops]
    shape = line.values[0].type.shape
    for value in line.values:
        value.set_type(ir.VectorType.get([shape[line.dim]], value.type.element_type))
    for op, takes_vectors in ops:
        if not takes_vectors:
            _keep_matrices(op, line, shape)
        elif op.name in (VECTOR_LOAD, VECTOR_STORE):
            _drop_from_memref(op, 1 - line.dim, kernel)
        elif op.name == vectors.CONSTANT:
            emit.resize_splat(op)
        elif op.name == vectors.IOTA:
            op.attributes["dimension"] = ir.IntegerAttr.get(op.attributes["dimension"].type, 0)
        elif op.name == vectors.BROADCAST_IN_DIM and op.result in line.values:
            op.attributes[_DIMS] = ir.DenseI64ArrayAttr.get([0])
        elif op.name == vectors.BROADCAST_IN_DIM:
            dims = vectors.broadcast_dims(op)
            op.attributes[_DIMS] = ir.DenseI64ArrayAttr.get([dims[line.dim]])


def _keep_matrices(op: ir.Operation, line: _Line, shape: list[int]) -> None:
    for number, value in enumerate(op.operands):
        if value in line.values:
            with ir.InsertionPoint(op), op.location:
                op.operands[number] = _reshaped(value, shape)
    for value in (result for result in op.results if result in line.values):
        flat = value.type.shape
        value.set_type(ir.VectorType.get(shape, value.type.element_type))
        emit.wrap_uses(value, functools.partial(_reshaped, shape=flat))


def _reshaped(value: Vector, shape: list[int]) -> Vector:
    return vector.shape_cast(ir.VectorType.get(shape, value.type.element_type), value)


def _drop_from_memref(op: ir.Operation, dim: int, kernel: Kernel) -> None:
    number = int(op.name == VECTOR_STORE)
    view = op.operands[number]
    with ir.InsertionPoint(op), op.location:
        op.operands[number] = emit.subview(view, [0, 0], view.type.shape, drop=[dim])
    # The threads that share a row all hold its element.
    emit.drop_optimized(op)
    if op.name == VECTOR_STORE:
        fence_store(op, kernel)
