"""Builders for the ops that several rewrites insert."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, nvvm, scf, vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.core.capture_record import KEEP_INDEX
from mosaic_passes.hardware.targets import (
    SLICES_TRANSPOSED_VIEWS,
    WARPGROUP_THREADS,
    Feature,
    lacks,
)
from mosaic_passes.ir import dialect
from mosaic_passes.ir.buffers import BY_ADDRESS, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import (
    attribute_value,
    is_smem,
    is_transposed,
    owner,
    strides_of,
    target_around,
    uses,
)

_PTX_REGISTER_CLASSES = {1: "b", 16: "h", 32: "r", 64: "l"}

MADE_IN = "mosaic_opt.layout"


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def i32(value: int) -> ir.Value:
    return constant(integer(32), value)


def splat(type_: ir.Type, value: float) -> ir.Value:
    """A constant scalar, or a vector of one."""
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    is_float = isinstance(element, ir.FloatType)
    scalar = ir.FloatAttr.get(element, value) if is_float else ir.IntegerAttr.get(element, value)
    attribute = scalar if element == type_ else ir.DenseElementsAttr.get_splat(type_, scalar)
    return constant(type_, attribute)


def broadcast(scalar: ir.Value, shape: Sequence[int]) -> ir.Value:
    return vector.broadcast(ir.VectorType.get(shape, scalar.type), scalar)


def resize_splat(op: ir.Operation) -> None:
    """Makes a constant's attribute follow its new type."""
    element = ir.DenseElementsAttr(op.attributes["value"]).get_splat_value()
    op.attributes["value"] = ir.DenseElementsAttr.get_splat(op.result.type, element)


def clone(op: ir.Operation, operands: Mapping[int, ir.Value]) -> ir.Operation:
    """With other operands, by number."""
    cloned = op.clone().operation
    for number, value in operands.items():
        cloned.operands[number] = value
    return cloned


def replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def wrap_uses(value: ir.Value, wrap: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Emits `wrap(value)` right after the op that makes `value`, and has all users take that."""
    users, op = uses(value), owner(value)
    with ir.InsertionPoint.after(op), op.location:
        wrapped = wrap(value)
    for user, number in users:
        user.operands[number] = wrapped
    return wrapped


def drop_optimized(op: ir.Operation) -> bool:
    """Lets a load or store be slow. Returns whether that changed anything."""
    if op.name not in (VECTOR_LOAD, VECTOR_STORE) or attribute_value(op, "optimized") is False:
        return False
    op.attributes["optimized"] = ir.BoolAttr.get(False)
    return True


@dataclasses.dataclass(frozen=True)
class Index:
    """An unsigned integer in the IR, or a vector of them, with Python's operators."""

    value: ir.Value

    def __add__(self, other: "Index | int") -> "Index":
        return Index(arith.addi(self.value, self._operand(other)))

    def __mul__(self, other: "Index | int") -> "Index":
        return Index(arith.muli(self.value, self._operand(other)))

    def __floordiv__(self, other: "Index | int") -> "Index":
        return Index(arith.divui(self.value, self._operand(other)))

    def __mod__(self, other: "Index | int") -> "Index":
        return Index(arith.remui(self.value, self._operand(other)))

    def is_below(self, limit: int) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.ult, self.value, self._operand(limit))

    def select(self, options: Sequence[int]) -> "Index":
        """The option of this number."""
        chosen = self._operand(options[-1])
        for number in reversed(range(len(options) - 1)):
            chosen = arith.select(self.is_below(number + 1), self._operand(options[number]), chosen)
        return Index(chosen)

    def _operand(self, other: "Index | int") -> ir.Value:
        return other.value if isinstance(other, Index) else splat(self.value.type, other)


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
    op = llvm.InlineAsmOp(void, operands, instruction, constraints, has_side_effects=True)
    if convergent:
        dialect.make_convergent(op.operation)


def proxy_fence(near: ir.Operation, spaces: str = "") -> None:
    """Shows this thread's stores to the async proxy, if the target has one."""
    if not lacks(target_around(near), Feature.TMA):
        ptx(f"fence.proxy.async{spaces};")


def load_matrices(pointer: ir.Value, count: int, *, transposed: bool = False) -> list[ir.Value]:
    """`ldmatrix`: each lane points at a row, and gets a word of each matrix."""
    loaded = nvvm.ldmatrix(
        pointer,
        num=count,
        layout=nvvm.MMALayout.col if transposed else nvvm.MMALayout.row,
        shape=ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m=8, n=8>"),
        elt_type=nvvm.LdStMatrixEltType.B16,
    )
    if count == 1:
        return [loaded]
    return [llvm.extractvalue(integer(32), loaded, [i]) for i in range(count)]


def warpgroup_index() -> ir.Value:
    return arith.divui(to_i32(gpu.thread_id(gpu.Dimension.x)), i32(WARPGROUP_THREADS))


def thread_in_warpgroup(threads: int = WARPGROUP_THREADS) -> ir.Value:
    """Or in a warp or a block of so many `threads`."""
    return arith.remui(to_i32(gpu.thread_id(gpu.Dimension.x)), i32(threads))


def in_place(number: ir.Value) -> ir.Value:
    """The same i32. LLVM cannot hoist what is computed from it out of a loop."""
    return llvm.inline_asm(number.type, [number], "mov.b32 $0, $1;", "=r,r", has_side_effects=True)


def in_block(address: ir.Value, rank: ir.Value) -> ir.Value:
    """The same place in the SMEM of another block of the cluster."""
    instruction = "mapa.shared::cluster.u32 $0, $1, $2;"
    return llvm.inline_asm(integer(32), [address, rank], instruction, "=r,r,r")


def leader_of_pair() -> ir.Value:
    return arith.andi(_rank(), i32(-2))


def is_leader_of_pair() -> ir.Value:
    return (Index(_rank()) % 2).is_below(1)


def _rank() -> ir.Value:
    return llvm.inline_asm(integer(32), [], "mov.u32 $0, %cluster_ctarank;", "=r")


def warpgroup_barrier() -> None:
    # JAX keeps named barrier 0 for the block, and 1 + i for warpgroup i.
    barrier = arith.addi(warpgroup_index(), i32(1))
    ptx(f"bar.sync $0, {WARPGROUP_THREADS};", barrier, convergent=True)


@contextlib.contextmanager
def between_barriers() -> Iterator[None]:
    """For stores by which an element may pass from one thread to another."""
    warpgroup_barrier()
    yield
    warpgroup_barrier()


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
    is_static = all(isinstance(start, int) for start in starts)
    if list(sizes) == source.type.shape and is_static and not drop:
        return source
    if (
        source.type.rank == 2
        and is_transposed(source.type)
        and not (SLICES_TRANSPOSED_VIEWS or drop)
    ):
        return transpose(subview(transpose(source, (1, 0)), starts[::-1], sizes[::-1]), (1, 0))
    strides, offset = source.type.get_strides_and_offset()[0], static_offset(source.type)
    dynamic = [start for start in starts if not isinstance(start, int)]
    if offset is not None:
        offset = None if dynamic else offset + sum(map(operator.mul, starts, strides))
    kept = [dim for dim in range(len(sizes)) if dim not in drop]
    result = strided_like(source.type, [sizes[d] for d in kept], [strides[d] for d in kept], offset)
    static = [s if isinstance(s, int) else ir.ShapedType.get_dynamic_size() for s in starts]
    return memref.SubViewOp(result, source, dynamic, [], [], static, sizes, [1] * len(sizes)).result


def transpose(view: ir.Value, order: Sequence[int]) -> ir.Value:
    old = view.type
    shape, strides = ([items[dim] for dim in order] for items in (old.shape, strides_of(old)))
    flipped = strided_like(old, shape, strides, static_offset(old))
    return memref.transpose(flipped, view, ir.AffineMap.get_permutation(order))


def with_transforms(view: ir.Value, transforms: Transforms) -> ir.Value:
    return mosaic_gpu.with_transforms(view, transforms.to_attribute(view.type))


def layout_cast(value: ir.Value, layout: TiledLayout | ir.Attribute) -> ir.Value:
    attribute = layout.to_attribute() if isinstance(layout, TiledLayout) else layout
    return mosaic_gpu.layout_cast(value, attribute)


def made_in(value: ir.Value, layout: TiledLayout | ir.Attribute) -> ir.Value:
    """For a load or an iota. JAX's CSE would merge it with a like one in another layout."""
    pinned = layout_cast(value, layout)
    owner(value).attributes[MADE_IN] = owner(pinned).attributes["new_layout"]
    return pinned


def keep_index(iota: ir.Value) -> ir.Value:
    """Without the mark, JAX numbers it wrongly in some layouts."""
    owner(iota).attributes[KEEP_INDEX] = ir.UnitAttr.get()
    return iota


def vector_part(value: ir.Value, offsets: Sequence[int], sizes: Sequence[int]) -> ir.Value:
    if list(sizes) == value.type.shape:
        return value
    part = ir.VectorType.get(sizes, value.type.element_type)
    return vector.extract_strided_slice(part, value, offsets, sizes, [1] * len(sizes))


# jaxlib replaces the generated constructors of these two ops, but mypy sees only those.
def branch(condition: ir.Value, results: Sequence[ir.Type] = ()) -> Any:
    return cast(Any, scf.IfOp)(condition, results, has_else=bool(results))


@contextlib.contextmanager
def loop(start: ir.Value, stop: int, step: int) -> Iterator[ir.Value]:
    op = cast(Any, scf.ForOp)(start, i32(stop), i32(step))
    with ir.InsertionPoint(op.body):
        yield op.induction_variable
        scf.yield_([])


@contextlib.contextmanager
def when(condition: ir.Value | None) -> Iterator[None]:
    """Emits under `condition`, or without one."""
    if condition is None:
        yield
        return
    with ir.InsertionPoint(branch(condition).then_block):
        yield
        scf.yield_([])


@contextlib.contextmanager
def custom_primitive(
    operands: Sequence[ir.Value],
    transforms: Sequence[Transforms],
    layouts: Sequence[TiledLayout] = (),
    results: Sequence[tuple[ir.Type, TiledLayout]] = (),
) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
    """Emits into a body that JAX inlines as it is. `transforms` and `layouts` are the operands'.

    Gives the body's arguments, and a list for its results that afterwards holds the op's.
    """
    in_smem = [operand.type for operand in operands if is_smem(operand.type)]
    op = mosaic_gpu.CustomPrimitiveOp(
        [type_ for type_, _ in results],
        operands,
        [layout.to_attribute() for layout in layouts],
        [given.to_attribute(view) for given, view in zip(transforms, in_smem, strict=True)],
        [layout.to_attribute() for _, layout in results],
    )
    if any(given.swizzle for given in transforms):
        op.attributes[BY_ADDRESS] = ir.UnitAttr.get()
    body = op.body.blocks.append(*(operand.type for operand in operands))
    values: list[ir.Value] = []
    with ir.InsertionPoint(body):
        yield list(body.arguments), values
        mosaic_gpu.return_(values)
    values[:] = op.results
