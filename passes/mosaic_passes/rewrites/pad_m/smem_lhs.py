"""Gives an LHS in SMEM 64 more rows, in every stage.

    stage 0: [ author | junk ]  stage 1: [ author | junk ]  ...

The old views keep the author's rows. A copy that used to span several stages, or several
tile rows of a transposed LHS, no longer sees contiguous memory, and is split.
"""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import SWIZZLE_ROWS
from mosaic_passes.ir import dialect
from mosaic_passes.ir.buffers import WARP_MAP, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import ancestors, enclosing, size_in_bytes, strides_of
from mosaic_passes.ir.views import Extent, View
from mosaic_passes.rewrites.common import copies, emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.junk import may_borrow
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rewrites.pad_m.group import FULL, HALF, PaddingGroup


class SmemLhsPadding:
    def __init__(
        self, kernel: Kernel, allocator: Allocator, buffer: Buffer, group: PaddingGroup
    ) -> None:
        require_allocated_here(buffer)
        require_sole_owner(kernel, buffer)
        self._allocator, self._buffer = allocator, buffer
        self._operands = {
            mma: buffer.views[mma.operand(LHS)]
            for mma in group.mmas
            if mma.operand(LHS) in buffer.views
        }
        row_dims = {view.dims[0] for view in self._operands.values()}
        if len(row_dims) > 1:
            raise Declined(f"{buffer} is an LHS both plain and transposed")
        [self._dim] = row_dims
        for mma, view in self._operands.items():
            _require_indices_in_reach(mma, view)
            if not may_borrow(buffer, view, self._dim):
                raise Declined(
                    f"the MMA takes a part of {buffer}, and the next is written by itself"
                )

        shape = buffer.type.shape
        last_row = max(view.extents[self._dim].max_start for view in self._operands.values())
        self._splits = []
        # Rows below the author's serve as junk, if the buffer has enough of them.
        if last_row + FULL > shape[self._dim]:
            shape[self._dim] += FULL - HALF
            piece = dict.fromkeys(range(self._dim), 1)
            if self._dim == len(shape) - 1:
                piece[self._dim - 1] = SWIZZLE_ROWS
            self._splits = [
                copies.CopySplit(a, piece) for a in buffer.accesses if copies.is_copy(a)
            ]
        self._type = emit.smem_type(shape, buffer.type.element_type)
        if shape != buffer.type.shape:
            allocator.grow_smem(buffer, size_in_bytes(self._type))

    def apply(self) -> None:
        buffer = self._buffer
        # Slices share their transforms only through an alias id.
        if buffer.alias_id is None:
            alias_id = self._allocator.new_alias_id()
            for op in buffer.slices:
                dialect.set_alias_id(op, alias_id)
        if self._type.shape != buffer.type.shape:
            self._grow()
        for split in self._splits:
            split.apply()
        for mma, view in self._operands.items():
            with ir.InsertionPoint(mma.op), mma.op.location:
                mma.op.operands[LHS] = self._full_height(view)

    def _grow(self) -> None:
        strides = strides_of(self._type)
        for view in self._buffer.views.values():
            old = view.value.type
            offset = sum(e.start * stride for e, stride in zip(view.extents, strides, strict=True))
            view.value.set_type(
                emit.strided_like(
                    old,
                    old.shape,
                    [strides[dim] for dim in view.dims],
                    None if emit.static_offset(old) is None else offset,
                )
            )
        for op in self._buffer.slices:
            op.result.set_type(self._type)
            with ir.InsertionPoint.after(op), op.location:
                authors = emit.subview(op.result, [0] * len(strides), self._buffer.type.shape)
            op.result.replace_all_uses_except(authors, authors.owner.operation)

    def _full_height(self, view: View) -> ir.Value:
        buffer = self._buffer
        whole = mosaic_gpu.slice_smem(self._type, buffer.offset, alias_id=buffer.alias_id)
        if buffer.transforms:
            whole = emit.with_transforms(whole, buffer.transforms)
        sizes = [FULL if d == self._dim else extent.size for d, extent in enumerate(view.extents)]
        dropped = set(range(len(sizes))) - set(view.dims)
        matrix = emit.subview(whole, [_start(extent) for extent in view.extents], sizes, dropped)
        if view.dims[0] < view.dims[1]:
            return matrix
        old = matrix.type
        flipped = emit.strided_like(
            old, old.shape[::-1], strides_of(old)[::-1], emit.static_offset(old)
        )
        return memref.transpose(flipped, matrix, ir.AffineMap.get_permutation([1, 0]))


def _start(extent: Extent) -> int | ir.Value:
    if not extent.dynamic:
        return extent.start
    start, *terms = extent.dynamic
    if extent.start:
        terms.append(arith.constant(start.type, extent.start))
    for term in terms:
        start = arith.addi(start, term)
    return start


def _require_indices_in_reach(mma: Mma, view: View) -> None:
    """A `warp_map` body can use only the values that are defined in it."""
    region = enclosing(mma.op, WARP_MAP)
    for index in (value for extent in view.extents for value in extent.dynamic):
        owner = index.owner.owner if isinstance(index.owner, ir.Block) else index.owner
        if region and region not in ancestors(owner.operation):
            raise Declined("the LHS is sliced outside the warp_map that multiplies it")
