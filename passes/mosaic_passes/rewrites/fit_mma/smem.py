"""A padded MMA operand in SMEM."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.buffers import (
    ASYNC_LOAD,
    ASYNC_STORE,
    VECTOR_LOAD,
    VECTOR_STORE,
    Buffer,
)
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.mma import TCGEN05_MMA, WGMMA
from mosaic_passes.analysis.ops import size_in_bytes, strides_of
from mosaic_passes.analysis.views import View
from mosaic_passes.rewrites import emit
from mosaic_passes.rewrites.allocator import Allocator
from mosaic_passes.rewrites.fit_mma.arrangement import Arrangement
from mosaic_passes.rewrites.fit_mma.storage import Start, Storage, start_of
from mosaic_passes.rewrites.rewrite import Declined, require_allocated_here, require_sole_owner
from mosaic_passes.targets import SWIZZLE_ROWS

_PADDABLE = (ASYNC_LOAD, ASYNC_STORE, VECTOR_LOAD, VECTOR_STORE, TCGEN05_MMA, WGMMA)


def require_rearrangeable(kernel: Kernel, buffer: Buffer, arrangement: Arrangement) -> None:
    require_allocated_here(buffer)
    require_sole_owner(kernel, buffer)
    # TMA and the tensor cores swizzle by address, but loads and stores by offset.
    if buffer.offset % (alignment := SWIZZLE_ROWS * arrangement.swizzle):
        raise Declined(
            f"{buffer} starts at byte {buffer.offset}, and the {arrangement.swizzle}-byte swizzle "
            f"needs a multiple of {alignment}"
        )


class PaddedSmem(Storage):
    """Its type is [stages..., rows, columns], or in panels [stages..., panels, rows, width]."""

    def __init__(
        self,
        kernel: Kernel,
        allocator: Allocator,
        buffer: Buffer,
        arrangement: Arrangement,
        rows: int,
        columns: int,
    ) -> None:
        super().__init__(buffer)
        require_rearrangeable(kernel, buffer, arrangement)
        for access in buffer.accesses:
            if access.op.name not in _PADDABLE:
                raise Declined(
                    f"{buffer} is an operand of {access.op.name}, which cannot be padded"
                )
        self.arrangement, self.rows, self.columns = arrangement, rows, columns
        self.width = arrangement.width(buffer)
        self._stages = buffer.type.shape[:-2]
        matrix = (
            (columns // self.width, rows, self.width) if arrangement.in_panels else (rows, columns)
        )
        self._type = emit.smem_type([*self._stages, *matrix], buffer.type.element_type)
        self.size = size_in_bytes(self._type)
        self._alias_id, self._untiled_alias_id = allocator.new_alias_id(), allocator.new_alias_id()
        allocator.grow_smem(buffer, self.size)

    @property
    def band(self) -> int:
        """How many rows of one column of tiles are contiguous."""
        return self.rows if self.arrangement.in_panels else SWIZZLE_ROWS

    def untiled(self, starts: Sequence[Start], rows: int) -> ir.Value:
        """Emits a view of some rows of one band. `starts` are the stages, band, panel and row."""
        shape = [
            *self._stages,
            self.rows // self.band,
            self.columns // self.width,
            self.band,
            self.width,
        ]
        whole = mosaic_gpu.slice_smem(
            emit.smem_type(shape, self.buffer.type.element_type),
            self.buffer.offset,
            alias_id=self._untiled_alias_id,
        )
        whole = emit.with_transforms(whole, Transforms((), self.arrangement.swizzle))
        outer = range(len(shape) - 2)
        return emit.subview(whole, [*starts, 0], [*(1 for _ in outer), rows, self.width], outer)

    def _new_root(self, old: ir.Operation) -> ir.Value:
        root = mosaic_gpu.slice_smem(self._type, self.buffer.offset, alias_id=self._alias_id)
        return emit.with_transforms(root, self.arrangement.transforms(self.buffer))

    def _part(
        self, whole: ir.Value, view: View, offsets: Sequence[int], sizes: Sequence[int]
    ) -> ir.Value:
        offset_of, size_of = (
            dict(zip(view.dims, offsets, strict=True)),
            dict(zip(view.dims, sizes, strict=True)),
        )
        starts = [
            start_of(extent, offset_of.get(dim, 0)) for dim, extent in enumerate(view.extents)
        ]
        lengths = [size_of.get(dim, 1) for dim in range(len(starts))]
        dropped = [dim for dim in range(len(starts)) if dim not in view.dims]
        if self.arrangement.in_panels:
            row_dim = len(starts) - 2
            panel = start_of(view.extents[-1], offset_of[row_dim + 1], self.width)
            starts[row_dim:], lengths[row_dim:] = (
                (panel, starts[row_dim], 0),
                (1, *lengths[row_dim:]),
            )
            dropped.append(row_dim)
        return _in_order_of(view, emit.subview(whole, starts, lengths, dropped))

    def _cuts(self, view: View, shape: Sequence[int]) -> tuple[int, int]:
        dim = view.dims.index(self.buffer.type.rank - 1)
        return dim, math.gcd(shape[dim], self.width) if self.arrangement.in_panels else shape[dim]


def _in_order_of(view: View, part: ir.Value) -> ir.Value:
    """Transposes `part` as `view` is transposed."""
    order = [sorted(view.dims).index(dim) for dim in view.dims]
    if order == sorted(order):
        return part
    old = part.type
    shape, strides = ([items[dim] for dim in order] for items in (old.shape, strides_of(old)))
    flipped = emit.strided_like(old, shape, strides, emit.static_offset(old))
    return memref.transpose(flipped, part, ir.AffineMap.get_permutation(order))
