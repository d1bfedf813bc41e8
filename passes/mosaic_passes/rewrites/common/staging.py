"""Passes a value from one register layout to another, through SMEM."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.driver.state import PassState
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import size_in_bytes
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import SCRATCH, Allocator


class Staging:
    """A tile of SMEM for each warpgroup. Creating one only plans; the methods emit IR."""

    def __init__(
        self, allocator: Allocator, state: PassState, shape: Sequence[int], element: ir.Type
    ) -> None:
        self._allocator, self._state = allocator, state
        self._type = emit.smem_type(shape, element)
        self._scratch = allocator.scratch(size_in_bytes(self._type))

    def view(self, transforms: Transforms) -> ir.Value:
        """The running warpgroup's tile."""
        scratch, shape = self._scratch, self._type.shape
        step = scratch.bytes_per_warpgroup // size_in_bytes(self._type)
        tiles = [scratch.warpgroups * step] if scratch.warpgroups > 1 else []
        whole = mosaic_gpu.slice_smem(
            emit.smem_type([*tiles, *shape], self._type.element_type),
            scratch.block.offset,
            alias_id=self._allocator.new_alias_id(),
        )
        stride = ir.IntegerAttr.get(emit.integer(32), scratch.bytes_per_warpgroup)
        whole.owner.attributes[SCRATCH] = stride
        whole = emit.with_transforms(whole, transforms)
        if not tiles:
            return whole
        mine = arith.muli(emit.warpgroup_index(), emit.i32(step))
        starts = [arith.index_cast(ir.IndexType.get(), mine), *[0] * len(shape)]
        return emit.subview(whole, starts, [1, *shape], drop=[0])

    def write(self, vector: ir.Value, view: ir.Value, *, optimized: bool = False) -> None:
        """Stores `vector` at the start of `view`, after all earlier reads and before all later."""
        shape = vector.type.shape
        destination = emit.subview(view, [0] * len(shape), shape)
        fence_store(mosaic_gpu.vector_store(vector, destination, optimized=optimized), self._state)

    def read(
        self, view: ir.Value, shape: Sequence[int], layout: TiledLayout, *, optimized: bool = False
    ) -> ir.Value:
        """Loads `shape` from the start of `view`."""
        source = emit.subview(view, [0] * len(shape), shape)
        return emit.layout_cast(mosaic_gpu.vector_load(source, optimized=optimized), layout)

    def convert(self, vector: ir.Value, layout: TiledLayout) -> ir.Value:
        self.write(vector, tile := self.view(Transforms()))
        return self.read(tile, vector.type.shape, layout)


def fence_store(store: ir.Operation, state: PassState) -> None:
    """Puts warpgroup barriers around a `vector_store`, unless JAX is going to."""
    if not state.auto_barriers:
        for point in (ir.InsertionPoint(store), ir.InsertionPoint.after(store)):
            with point:
                emit.warpgroup_barrier()
