"""Reads and splits TMA copies between GMEM and SMEM."""

import dataclasses
import itertools
from collections.abc import Mapping

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.analysis.integers import Facts, facts_of
from mosaic_passes.analysis.tma import BARRIER_GROUP, INDEX_GROUPS
from mosaic_passes.ir.buffers import ASYNC_LOAD, ASYNC_STORE, Access, Buffer
from mosaic_passes.ir.divisibility import is_multiple
from mosaic_passes.ir.ops import operand_group
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined


@dataclasses.dataclass(frozen=True)
class CopyAxis:
    """The GMEM side of one dimension of the SMEM view."""

    gmem_dim: int
    gmem_size: int
    length: int
    index_operand: int


def is_copy(access: Access) -> bool:
    return access.op.name in INDEX_GROUPS


def copy_axes(access: Access) -> dict[int, CopyAxis]:
    """The axes of a copy, by dimension of the SMEM buffer."""
    op = access.op
    gmem_shape = op.operands[1 - access.operand].type.shape
    indices = operand_group(op, INDEX_GROUPS[op.name])
    axes = [
        CopyAxis(dim, gmem_shape[dim], length, indices[dim])
        for dim, length in enumerate(op.attributes["slice_lengths"])
        if length >= 0
    ]
    return dict(zip(access.view.dims, axes, strict=False))


def moves_whole_tiles(buffer: Buffer, copy: Access, tile: Mapping[int, int]) -> bool:
    """Whether JAX tiles the array rightly. `tile` is by dimension of the buffer."""
    for dim, axis in copy_axes(copy).items():
        index = copy.op.operands[axis.index_operand]
        if dim not in tile or isinstance(index.type, ir.VectorType):
            continue
        if axis.gmem_size % tile[dim] or not is_multiple(index, tile[dim]):
            return False
        # JAX ignores the start along an array of one tile, so no piece may lie outside it.
        if axis.gmem_size == tile[dim] and (
            axis.length > tile[dim] or facts_of(index, buffer) != Facts.of_constant(0)
        ):
            return False
    return True


def require_plain(access: Access) -> None:
    op, view = access.op, access.view
    if op.name == ASYNC_LOAD and not operand_group(op, BARRIER_GROUP):
        raise Declined("a cp.async copy would have to be split")
    if list(view.dims) != sorted(view.dims):
        raise Declined("a transposing copy would have to be split")
    if any(isinstance(operand.type, ir.VectorType) for operand in op.operands):
        raise Declined("a gather or scatter would have to be split")


def require_splittable(access: Access, piece: Mapping[int, int]) -> None:
    if piece:
        require_plain(access)
    axes = copy_axes(access)
    for dim, size in piece.items():
        if axes[dim].length != access.view.extents[dim].size or axes[dim].length % size:
            raise Declined("a copy would have to be split along a partitioned or ragged axis")


def clone(op: ir.Operation, operands: Mapping[int, ir.Value], lengths: list[int]) -> ir.Operation:
    piece = op.clone().operation
    for number, value in operands.items():
        piece.operands[number] = value
    piece.attributes["slice_lengths"] = ir.DenseI64ArrayAttr.get(lengths)
    return piece


def replace(op: ir.Operation, pieces: list[ir.Operation]) -> None:
    if op.name == ASYNC_STORE:
        # `wait_smem_to_gmem` counts groups, so the pieces must stay one.
        for piece in pieces[:-1]:
            piece.attributes["commit_group"] = ir.BoolAttr.get(False)
    op.erase()


class CopySplit:
    """Replaces a copy by several that move the same bytes, so its barrier's count still holds."""

    def __init__(self, access: Access, piece: Mapping[int, int]) -> None:
        """`piece` limits the size of a piece, by dimension of the buffer. Only plans."""
        self._access, self._axes = access, copy_axes(access)
        self._piece = {dim: n for dim, n in piece.items() if n < access.view.extents[dim].size}
        require_splittable(access, self._piece)

    def apply(self, repeat: Mapping[int, int] | None = None, period: int = 1) -> None:
        """Along the dimensions in `repeat`, the `period` pieces at that GMEM offset repeat."""
        if not self._piece:
            return
        op, extents = self._access.op, self._access.view.extents
        starts = [range(0, extents[dim].size, size) for dim, size in self._piece.items()]
        with ir.InsertionPoint(op), op.location:
            corners = (dict(zip(self._piece, c, strict=True)) for c in itertools.product(*starts))
            replace(op, [self._emit(corner, repeat or {}, period) for corner in corners])

    def _emit(
        self, corner: Mapping[int, int], repeat: Mapping[int, int], period: int
    ) -> ir.Operation:
        access, op = self._access, self._access.op
        view = access.view
        starts = [corner.get(dim, 0) for dim in view.dims]
        sizes = [self._piece.get(dim, view.extents[dim].size) for dim in view.dims]
        operands = {access.operand: emit.subview(op.operands[access.operand], starts, sizes)}
        lengths = list(op.attributes["slice_lengths"])
        for dim, start in corner.items():
            axis = self._axes[dim]
            lengths[axis.gmem_dim] = self._piece[dim]
            if (
                shift := repeat[dim] + start % (period * self._piece[dim])
                if dim in repeat
                else start
            ):
                index = op.operands[axis.index_operand]
                operands[axis.index_operand] = arith.addi(index, arith.constant(index.type, shift))
        return clone(op, operands, lengths)
