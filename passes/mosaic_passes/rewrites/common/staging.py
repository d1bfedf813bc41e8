"""Passes a value from one register layout to another, through SMEM."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.buffers import SCRATCH
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import owner, size_in_bytes
from mosaic_passes.ir.vectors import bits_of, with_element
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator


class Staging:
    """A tile of SMEM for each warpgroup. Creating one only plans; the methods emit IR."""

    def __init__(self, allocator: Allocator, shape: Sequence[int], element: ir.Type) -> None:
        self._allocator, self.type = allocator, emit.smem_type(shape, _addressable(element))
        self._scratch = allocator.scratch(size_in_bytes(self.type))
        self.transforms = Transforms()

    def view(self, transforms: Transforms | None = None, shape: Sequence[int] = ()) -> ir.Value:
        """The running warpgroup's tile. A `shape` must have as many elements as its own."""
        scratch, shape = self._scratch, shape or self.type.shape
        step = scratch.bytes_per_warpgroup // size_in_bytes(self.type)
        tiles = [scratch.warpgroups * step] if scratch.warpgroups > 1 else []
        whole = mosaic_gpu.slice_smem(
            emit.smem_type([*tiles, *shape], self.type.element_type),
            scratch.block.offset,
            alias_id=self._allocator.new_alias_id(),
        )
        stride = ir.IntegerAttr.get(emit.integer(32), scratch.bytes_per_warpgroup)
        owner(whole).attributes[SCRATCH] = stride
        whole = emit.with_transforms(whole, transforms or self.transforms)
        if not tiles:
            return whole
        mine = arith.muli(emit.warpgroup_index(), emit.i32(step))
        starts = [arith.index_cast(ir.IndexType.get(), mine), *[0] * len(shape)]
        return emit.subview(whole, starts, [1, *shape], drop=[0])

    def write(self, vector: ir.Value, view: ir.Value) -> None:
        """Stores `vector` at the start of `view`, after all earlier reads and before all later."""
        shape = vector.type.shape
        destination = emit.subview(view, [0] * len(shape), shape)
        store = mosaic_gpu.vector_store(vector, destination, optimized=False)
        fence_store(store, self._allocator.kernel)

    def convert(self, vector: ir.Value, layout: TiledLayout | None) -> ir.Value:
        self.write(widened(vector), tile := self.view())
        return narrowed(read(tile, layout), vector.type.element_type)


def _addressable(element: ir.Type) -> ir.Type:
    """Booleans and 4-bit values have no byte each. JAX compares nothing narrower than 16 bits."""
    return emit.integer(16) if bits_of(element) < 8 else element


def widened(vector: ir.Value) -> ir.Value:
    """Emits `vector` in the type in which staging memory holds it."""
    element = vector.type.element_type
    if _addressable(element) == element:
        return vector
    if isinstance(element, ir.FloatType):
        vector = arith.bitcast(with_element(vector, emit.integer(element.width)), vector)
    return arith.extui(with_element(vector, _addressable(element)), vector)


def narrowed(value: ir.Value, element: ir.Type) -> ir.Value:
    """Undoes `widened`, for a scalar too."""
    if value.type == with_element(value, element):
        return value
    if bits_of(element) == 1:  # JAX narrows only to whole bytes.
        return arith.cmpi(arith.CmpIPredicate.ne, value, emit.splat(value.type, 0))
    bits = arith.trunci(with_element(value, emit.integer(bits_of(element))), value)
    is_float = isinstance(element, ir.FloatType)
    return arith.bitcast(with_element(value, element), bits) if is_float else bits


def read(view: ir.Value, layout: TiledLayout | None) -> ir.Value:
    """Without a layout, inference chooses one."""
    loaded = mosaic_gpu.vector_load(view, optimized=False)
    return emit.layout_cast(loaded, layout) if layout else loaded


def fence_store(store: ir.Operation, kernel: Kernel) -> None:
    """Puts warpgroup barriers around a `vector_store`, unless JAX is going to."""
    if not kernel.auto_barriers:
        for point in (ir.InsertionPoint(store), ir.InsertionPoint.after(store)):
            with point:
                emit.warpgroup_barrier()
