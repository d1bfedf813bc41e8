"""Builders for the ops that several rewrites insert."""

from collections.abc import Collection, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.layouts import TiledLayout, Transforms
from mosaic_passes.targets import WARPGROUP_THREADS

_PTX_REGISTER_CLASSES = {1: "b", 16: "h", 32: "r", 64: "l"}


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def i32(value: int) -> ir.Value:
    return arith.constant(integer(32), value)


def to_i32(index: ir.Value) -> ir.Value:
    return arith.index_cast(integer(32), index)


def ptx(
    instruction: str,
    *operands: ir.Value,
    predicate: ir.Value | None = None,
    convergent: bool = False,
) -> None:
    """One instruction with integer operands and no result."""
    if predicate is not None:
        instruction, operands = f"@${len(operands)} {instruction}", (*operands, predicate)
    constraints = ",".join(_PTX_REGISTER_CLASSES[operand.type.width] for operand in operands)
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(
        void, operands, instruction, constraints, has_side_effects=True, convergent=convergent
    )


def warpgroup_index() -> ir.Value:
    return arith.divui(to_i32(gpu.thread_id(gpu.Dimension.x)), i32(WARPGROUP_THREADS))


def thread_in_warpgroup() -> ir.Value:
    return arith.remui(to_i32(gpu.thread_id(gpu.Dimension.x)), i32(WARPGROUP_THREADS))


def warpgroup_barrier() -> None:
    # JAX keeps named barrier 0 for the block, and 1 + i for warpgroup i.
    barrier = arith.addi(warpgroup_index(), i32(1))
    ptx(f"bar.sync $0, {WARPGROUP_THREADS};", barrier, convergent=True)


def smem_type(shape: Sequence[int], element: ir.Type) -> ir.MemRefType:
    smem = ir.Attribute.parse("#gpu.address_space<workgroup>")
    return ir.MemRefType.get(shape, element, memory_space=smem)


def strided_like(
    like: ir.MemRefType, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> ir.MemRefType:
    """A memref of `like`'s elements and memory. An `offset` of None is dynamic."""
    if offset is None:
        offset = ir.ShapedType.get_dynamic_stride_or_offset()
    plain = ir.MemRefType.get(shape, like.element_type, memory_space=like.memory_space)
    if plain.get_strides_and_offset() == (list(strides), offset):
        return plain
    layout = ir.StridedLayoutAttr.get(offset, strides)
    return ir.MemRefType.get(shape, like.element_type, layout, like.memory_space)


def static_offset(type_: ir.MemRefType) -> int | None:
    offset = type_.get_strides_and_offset()[1]
    return None if offset == ir.ShapedType.get_dynamic_stride_or_offset() else offset


def subview(
    source: ir.Value,
    starts: Sequence[int | ir.Value],
    sizes: Sequence[int],
    drop: Collection[int] = (),
) -> ir.Value:
    """A slice of `source`, without the dimensions in `drop`."""
    if list(sizes) == source.type.shape and not drop:
        return source
    strides, offset = source.type.get_strides_and_offset()[0], static_offset(source.type)
    dynamic = [start for start in starts if not isinstance(start, int)]
    if offset is not None:
        offset = None if dynamic else offset + sum(map(int.__mul__, starts, strides))
    kept = [dim for dim in range(len(sizes)) if dim not in drop]
    result = strided_like(source.type, [sizes[d] for d in kept], [strides[d] for d in kept], offset)
    static = [s if isinstance(s, int) else ir.ShapedType.get_dynamic_size() for s in starts]
    return memref.SubViewOp(result, source, dynamic, [], [], static, sizes, [1] * len(sizes)).result


def with_transforms(view: ir.Value, transforms: Transforms) -> ir.Value:
    return mosaic_gpu.with_transforms(view, transforms.to_attribute(view.type))


def layout_cast(vector: ir.Value, layout: TiledLayout) -> ir.Value:
    return mosaic_gpu.layout_cast(vector, layout.to_attribute())
