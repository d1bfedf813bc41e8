"""Reads descriptions from ops. A reader gives None where it cannot be sure."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.slots import stage_count
from mosaic_passes.core.diagnostics import position_of
from mosaic_passes.hardware.product import LHS, RHS, Product
from mosaic_passes.hardware.targets import SWIZZLES, TMEM_LANES, tmem_allocated_columns
from mosaic_passes.ir import buffers, ops, views
from mosaic_passes.ir.buffers import INITIALIZE_BARRIER, TMA_COPIES
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import LAUNCH, Kernel
from mosaic_passes.ir.layouts import Transforms, row_per_lane_layout
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import element_bits, format_shape, is_smem, is_tmem, precedes
from mosaic_passes.rules.descriptions import (
    Allocation,
    Barriers,
    Cargo,
    CopyEnds,
    Launch,
    MmaShapes,
    MmaTypes,
    RemoteAtomic,
    RemoteStore,
    SmemBuffer,
    SmemUse,
    TiledSlice,
    TmaBox,
    TmaElements,
    TmaSmemView,
    TmemBuffer,
    TmemCopy,
    TmemUse,
)

_Description = TypeVar("_Description")
_Read = Callable[[ir.Operation, Kernel], _Description | None]

_CARGO: dict[str, Cargo] = {
    buffers.COPY_DATA: "data",
    buffers.COPY_SCALES: "scales",
    buffers.COPY_METADATA: "sparse metadata",
}
_ATOMICS: dict[int | None, str] = {atomic.value: str(atomic) for atomic in mosaic_gpu.AtomicOpType}
_REDUCTIONS: dict[int | None, str] = {kind.value: str(kind) for kind in mosaic_gpu.TMAReduction}


class Reader(NamedTuple):
    op_names: tuple[str, ...]
    read: _Read[object]


# By the kind of description.
READERS: dict[type, Reader] = {}


def _reads(
    kind: type[_Description], *op_names: str
) -> Callable[[_Read[_Description]], _Read[_Description]]:
    def register(read: _Read[_Description]) -> _Read[_Description]:
        READERS[kind] = Reader(op_names, read)
        return read

    return register


def buffers_of(op: ir.Operation, kernel: Kernel, roles: tuple[str, ...]) -> list[buffers.Buffer]:
    """An MMA's roles are the names of its parameters, and those of other ops "smem" and "tmem"."""
    if mma := Mma.of(op):
        values = dict(zip(("acc", "a", "b"), op.operands, strict=False))
        values |= zip(("a_scale", "b_scale"), mma.scales, strict=False)
        values |= {} if mma.metadata is None else {"a_sparse_metadata": mma.metadata}
    else:  # A barrier is in SMEM too, but comes after the data.
        memrefs = (v for v in [*op.results, *op.operands] if is_smem(v.type) or is_tmem(v.type))
        values = {"smem" if is_smem(v.type) else "tmem": v for v in reversed(list(memrefs))}
    named = (values[role] for role in roles if role in values)
    return [kernel.buffer(value) for value in named if isinstance(value.type, ir.MemRefType)]


@_reads(Launch, LAUNCH)
def _launch(op: ir.Operation, kernel: Kernel) -> Launch | None:
    block, grid, cluster = kernel.block, kernel.grid, kernel.cluster
    return Launch(block, grid, cluster) if block and grid and cluster else None


# MMAs


@_reads(MmaShapes, *MMAS)
def _mma_shapes(op: ir.Operation, kernel: Kernel) -> MmaShapes | None:
    return MmaShapes(mma.product) if (mma := Mma.of(op)) else None


@_reads(Product, *MMAS)
def _product(op: ir.Operation, kernel: Kernel) -> Product | None:
    return product_of(mma, kernel) if (mma := Mma.of(op)) else None


@_reads(MmaTypes, *MMAS)
def _mma_types(op: ir.Operation, kernel: Kernel) -> MmaTypes | None:
    return MmaTypes(product, kernel.target) if (product := _product(op, kernel)) else None


def product_of(mma: Mma, kernel: Kernel) -> Product | None:
    """`mma`, with the swizzles that the kernel has pinned; None if its shapes disagree."""
    pins = tuple(buffer.transforms for buffer in _smem_buffers(kernel, mma))
    return _product_with(kernel, mma, pins)


@derived
def _smem_buffers(kernel: Kernel, mma: Mma) -> list[buffers.Buffer]:
    return [kernel.buffer(mma.operand(number)) for number in mma.smem_operands]


@derived
def _product_with(kernel: Kernel, mma: Mma, pins: tuple[Transforms | None, ...]) -> Product | None:
    product = mma.product
    lhs, rhs = product.lhs.shape, product.rhs.shape
    stated = lhs[0], rhs[1] * (1 + product.collective), lhs[1] * (1 + product.sparse)
    if stated != (product.m, product.n, product.k):
        return None
    operands = {LHS: product.lhs, RHS: product.rhs}
    for number, pinned in zip(mma.smem_operands, pins, strict=True):
        if pinned and pinned.swizzle in SWIZZLES:
            operands[number] = dataclasses.replace(operands[number], swizzle=pinned.swizzle)
    return dataclasses.replace(product, lhs=operands[LHS], rhs=operands[RHS])


# Buffers and barriers


def allocation_of(buffer: buffers.Buffer) -> Allocation:
    description = f"{format_shape(buffer.type.shape)} {buffer.type.element_type}"
    where = position_of(buffer.slices[0].location)
    stages = stage_count(buffer) if is_smem(buffer.type) else 1
    return Allocation(description, buffer.footprint, where, stages, buffer.offset)


@derived
def _data_buffers(kernel: Kernel) -> list[buffers.Buffer]:
    """Leaves out the barriers, and the unused slice that spans all of Pallas's buffers."""
    found = (
        buffer
        for buffer in kernel.buffers(buffers.SLICE_SMEM)
        if (buffer.accesses or buffer.alias_id is not None)
        and buffer.type.rank
        and not buffer.is_barrier
    )
    return sorted(found, key=lambda buffer: -buffer.footprint)


@_reads(SmemUse, buffers.SLICE_SMEM, LAUNCH)
def _smem_use(op: ir.Operation, kernel: Kernel) -> SmemUse | None:
    """At the largest buffer. The launch stands in if the canonicalizer removes that."""
    found = _data_buffers(kernel)
    if op.name != LAUNCH and not (found and op == found[0].slices[0]):
        return None
    if not (target := kernel.target) or (needed := kernel.smem_bytes or 0) <= target.smem_bytes:
        return None
    return SmemUse(needed, target.smem_bytes, list(map(allocation_of, found)), target.name)


def _tmem_allocation(op: ir.Operation) -> Allocation:
    type_ = op.result.type
    cells = math.prod(type_.shape) // max(ops.attribute_value(op, "packing") or 1, 1)
    description = f"{format_shape(type_.shape)} {type_.element_type}"
    return Allocation(description, -(-cells // TMEM_LANES), ops.position(op))


@_reads(TmemUse, buffers.TMEM_ALLOC)
def _tmem_use(op: ir.Operation, kernel: Kernel) -> TmemUse | None:
    """Of the allocations that surely hold their columns once `op` has run."""
    if not kernel.target or not (available := kernel.target.tmem_columns):
        return None
    earlier = [o for o in kernel.ops(buffers.TMEM_ALLOC) if o.block == op.block and precedes(o, op)]
    if earlier and not any(precedes(free, op) for free in kernel.ops("mosaic_gpu.tmem_dealloc")):
        live = list(map(_tmem_allocation, [*earlier, op]))
        return TmemUse(sum(tmem_allocated_columns(a.size) for a in live), available, live)
    own, slices = _tmem_allocation(op), kernel.buffers(buffers.SLICE_TMEM)
    return TmemUse(own.size, available, list(map(allocation_of, slices)) or [own])


@_reads(SmemBuffer, views.WITH_TRANSFORMS)
def _smem_buffer(op: ir.Operation, kernel: Kernel) -> SmemBuffer | None:
    view, stated = op.operands[0].type, ops.array_attribute(op, "transforms")
    tilings = [tuple(t.tiling) for t in stated if isinstance(t, mosaic_gpu.TileTransformAttr)]
    if len(tilings) != 1 or not view.has_static_shape:
        return None
    transforms = Transforms.from_attribute(ir.ArrayAttr(op.attributes["transforms"]), view)
    # The swizzle runs along another dimension of a transposed view.
    swizzle = None if ops.is_transposed(view) else transforms.swizzle
    return SmemBuffer(view.shape, str(view.element_type), element_bits(view), tilings[0], swizzle)


@_reads(TiledSlice, views.SUBVIEW)
def _tiled_slice(op: ir.Operation, kernel: Kernel) -> TiledSlice | None:
    source = op.operands[0].type
    if not is_smem(source) or ops.is_transposed(source):
        return None
    buffer = kernel.buffer(op.operands[0])
    transforms = tma.known_transforms(buffer, source)
    # Which windows `async_store_smem` can reach is for its own rule and rewrite to say.
    if not transforms or buffers.ASYNC_STORE_SMEM in buffer.accessed_by:
        return None
    starts, sizes = (ops.integers_attribute(op, f"static_{n}")[::-1] for n in ("offsets", "sizes"))
    dynamic = ir.ShapedType.is_dynamic_size
    cuts = zip(starts, sizes, reversed(transforms.tiling), strict=False)
    return TiledSlice([(None if dynamic(at) else at, n, t) for at, n, t in cuts if not dynamic(n)])


@_reads(TmemBuffer, buffers.SLICE_TMEM)
def _tmem_buffer(op: ir.Operation, kernel: Kernel) -> TmemBuffer | None:
    """Pallas refuses a misshapen one itself, unless the kernel is being captured or legalized."""
    buffer = kernel.buffer(op.result)
    layout, shape = buffer.tmem_layout, buffer.type.shape
    if not layout or len(shape) != 2 or layout.tiles_shape(shape):
        return None
    is_default = layout == row_per_lane_layout(layout.vector_length)
    return TmemBuffer(shape, layout.vector_length if is_default else None, layout.tiles[0])


@_reads(Barriers, INITIALIZE_BARRIER)
def _barriers(op: ir.Operation, kernel: Kernel) -> Barriers | None:
    """The op lowers with any number of barriers, as it keeps no register for their phases."""
    arrivals = ops.attribute_value(op, "arrival_count")
    return None if arrivals is None else Barriers(arrivals)


# Copies

_reads(tma.TmaCopy, *TMA_COPIES)(tma.tma_copy)


@_reads(TmaBox, *TMA_COPIES)
def _tma_box(op: ir.Operation, kernel: Kernel) -> TmaBox | None:
    copy = tma.tma_copy(op, kernel)
    return TmaBox(copy) if copy and copy.transforms and not copy.is_collective else None


@_reads(TmaElements, *TMA_COPIES)
def _tma_elements(op: ir.Operation, kernel: Kernel) -> TmaElements | None:
    if not (copy := tma.tma_copy(op, kernel)):
        return None
    # A collective of one block is no collective to JAX.
    needs_map = not (copy.is_bulk or (copy.is_collective and tma.multicast_blocks(op) == 1))
    reduction = _REDUCTIONS.get(ops.attribute_value(op, "reduction_op"))
    return TmaElements(copy.element, copy.bits, reduction, needs_map)


@_reads(TmaSmemView, *TMA_COPIES)
def _tma_smem_view(op: ir.Operation, kernel: Kernel) -> TmaSmemView | None:
    """A tiling can make a view contiguous, and so can taking one block's share of it."""
    if not (box := _tma_box(op, kernel)) or not (view := tma.smem_view(op).type).has_static_shape:
        return None
    shape, strides, tiling = view.shape, ops.strides_of(view), list(box.copy.tiles.values())
    if strides[-1] != 1:
        return None
    first = len(shape) - len(tiling)
    counts = [size // tile for size, tile in zip(shape[first:], tiling, strict=True)]
    between = [stride * math.prod(tiling[: n + 1]) for n, stride in enumerate(strides[first:])]
    within = [math.prod(tiling[n + 1 :]) for n in range(len(tiling))]
    return TmaSmemView([*shape[:first], *counts, *tiling], [*strides[:first], *between, *within])


@_reads(CopyEnds, *TMA_COPIES, buffers.ASYNC_STORE_SMEM, buffers.COPY_DATA)
def _copy_ends(op: ir.Operation, kernel: Kernel) -> CopyEnds | None:
    ends = source, destination = op.operands[0].type, op.operands[1].type
    if not all(isinstance(end, ir.ShapedType) and end.has_static_shape for end in ends):
        return None
    elements = str(source.element_type), str(destination.element_type)
    if op.name not in TMA_COPIES:
        copy = "a copy to TMEM" if op.name == buffers.COPY_DATA else "async_store_smem"
        return CopyEnds(copy, *elements, source.shape, destination.shape)
    if not (read := tma.tma_copy(op, kernel)):
        return None
    window = [length for length in read.lengths if length != tma.SQUEEZED]
    if op.name == buffers.ASYNC_STORE:
        return CopyEnds("a TMA copy", *elements, source.shape, window)
    wanted, leader = destination.shape, op.attributes.get("leader_tracked")
    if isinstance(leader, mosaic_gpu.CopyPartitionedAttr):
        if not kernel.cluster:
            return None
        blocks = math.prod(kernel.cluster[dim] for dim in tma.collective_dims(op))
        wanted = [size * blocks if n == leader.axis else size for n, size in enumerate(wanted)]
    return CopyEnds("a TMA copy", *elements, window, wanted)


@_reads(TmemCopy, *_CARGO)
def _tmem_copy(op: ir.Operation, kernel: Kernel) -> TmemCopy | None:
    smem, tmem = op.operands[0].type, op.operands[1].type
    if not (is_smem(smem) and is_tmem(tmem) and tmem.rank == 2):
        return None  # The dialect's verifier reports this.
    layout = kernel.buffer(op.operands[1]).tmem_layout
    element, packing = str(tmem.element_type), layout.vector_length if layout else None
    cargo, bits = _CARGO[op.name], element_bits(tmem)
    return TmemCopy(cargo, smem.shape, tmem.shape, element, bits, packing, kernel.target)


@_reads(RemoteStore, buffers.ASYNC_STORE_SMEM)
def _remote_store(op: ir.Operation, kernel: Kernel) -> RemoteStore:
    vector = op.operands[0].type
    return RemoteStore(vector.shape, str(vector.element_type), ops.size_in_bytes(vector))


def atomic_of(op: ir.Operation) -> str | None:
    """Such as "add"; None for a plain store."""
    return _ATOMICS.get(ops.attribute_value(op, "atomic_type"))


@_reads(RemoteAtomic, buffers.ASYNC_STORE_SMEM)
def _remote_atomic(op: ir.Operation, kernel: Kernel) -> RemoteAtomic | None:
    atomic = atomic_of(op)
    return RemoteAtomic(atomic, str(op.operands[0].type.element_type)) if atomic else None
