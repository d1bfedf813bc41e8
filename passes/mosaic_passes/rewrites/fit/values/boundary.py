"""Hands an op values of the author's shape, where no pattern can give it padded ones.

    padded --masked store--> staging --load--> op --store--> staging --masked load--> padded
           [--------- unpad ---------]            [---------- pad ----------]

A slice, a concatenation or a reshape only moves elements, so the trip itself does its work.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.registers import has_default_tiled_layout
from mosaic_passes.hardware.targets import SWIZZLES, WARPGROUP_THREADS
from mosaic_passes.ir import buffers, layouts, vectors
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import (
    array_attribute,
    enclosing,
    format_shape,
    integers_attribute,
    round_up,
)
from mosaic_passes.ir.vectors import Vector, is_vector, transferred
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rewrites.fit.axes import Axis, Padding
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values.padded import PaddedValues
from mosaic_passes.rewrites.fit.values.register_layouts import default_layout
from mosaic_passes.rewrites.fit.values.steps import DropOptimized, Step
from mosaic_passes.rewrites.fit.values.transfers import Masking
from mosaic_passes.rewrites.fit.values.trips import Side, Trip
from mosaic_passes.rules.layout.wording import pallas_name

_MOVES = (vectors.SLICE, vectors.CONCAT, vectors.SHAPE_CAST)
# JAX unrolls the code for each, and compiles more than this only slowly.
_MAX_ELEMENTS_PER_THREAD = 1024
# With more, sharing 64 rows among the warps takes fewer registers.
_MAX_ROWS_IN_EVERY_WARP = 16


def admits(op: ir.Operation) -> bool:
    """Whether an obstacle can go to the boundary. One on TMEM cannot, since its buffer grows."""
    return not (
        Mma.of(op)
        or op.name in (buffers.LOAD_TMEM, buffers.STORE_TMEM, *vectors.TERMINATORS)
        or (op.regions and op.name != buffers.CUSTOM_PRIMITIVE)
        or enclosing(op, buffers.WARP_MAP)
    )


@dataclasses.dataclass(frozen=True)
class Crossing(Step):
    trip: Trip


@dataclasses.dataclass(frozen=True)
class Unpad(Crossing):
    operand: int

    def apply(self) -> None:
        self.op.operands[self.operand] = self.trip.take(self.op.operands[self.operand])


@dataclasses.dataclass(frozen=True)
class Pad(Crossing):
    result: int
    as_written: ir.VectorType

    def apply(self) -> None:
        self.op.results[self.result].set_type(self.as_written)
        emit.wrap_uses(self.op.results[self.result], self.trip.take)


class Move(Crossing):
    def apply(self) -> None:
        op, corner = self.op, integers_attribute(self.op, "offsets")
        reshaped = op.name == vectors.SHAPE_CAST
        emit.replace(op, self.trip.take(*op.operands, corner=corner, reshaped=reshaped))


@dataclasses.dataclass(frozen=True)
class Fence(Step):
    """Threads that repeat an element must not overwrite it while one still has to read it."""

    kernel: Kernel

    def apply(self) -> None:
        fence_store(self.op, self.kernel)


def paddings_of_odd_shapes(ties: Ties) -> dict[Axis, Padding]:
    """A slice, say, may fit no layout. If no MMA has a say in its shape, it is padded as well."""
    operands = (mma.operand(number) for mma in ties.mmas for number in range(3))
    taken = {ties.axis(value, dim) for value in operands for dim in range(2)}
    grown = (*ties.operands, *ties.kernel.buffers(buffers.SLICE_TMEM))
    taken |= {ties.buffer_axis(each, dim) for each in grown for dim in range(each.type.rank)}
    paddings: dict[Axis, Padding] = {}
    for value in (v for op in ties.boundary if op.name in _MOVES for v in vectors.vectors_of(op)):
        axes = [ties.axis(value, dim) for dim in range(value.type.rank)]
        is_free = not any(axis.blocker or axis in taken for axis in axes)
        if len(axes) == 2 and is_free and not default_layout(value.type.shape):
            layout = (
                layouts.WGMMA_LAYOUT
                if axes[0].size > _MAX_ROWS_IN_EVERY_WARP
                else layouts.EVERY_WARP_LAYOUT
            )
            for axis, tile in zip(axes, layout.tiles[0], strict=True):
                paddings[axis] = Padding(axis.size, round_up(axis.size, tile))
    return paddings


def plan(op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
    if not any(value in padded.paddings for value in vectors.vectors_of(op)):
        return
    if op.name in _MOVES:
        yield from _plan_move(op, padded)
        return
    if op.name in (*vectors.LOADS, *vectors.STORES):
        _require_whole_tiles(op, padded)
        yield DropOptimized(op)
    for number, value in enumerate(op.operands):
        if value in padded.paddings:
            own = _own_side(op, op.operands, number, "in_layouts", padded.ties.kernel)
            yield Unpad(
                op,
                Trip.of({(): _side(op, value, padded)}, own, value.type, padded.allocator),
                number,
            )
    for number, value in enumerate(op.results):
        if value in padded.paddings:
            own = _own_side(op, op.results, number, "out_layouts", padded.ties.kernel)
            trip = Trip.of({(): own}, _side(op, value, padded), value.type, padded.allocator)
            yield Pad(op, trip, number, value.type)
    for result in filter(is_vector, op.results):
        yield from _relaxed(result, padded)


def _plan_move(op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
    parts, result = list(op.operands), op.result
    is_joined = op.name == vectors.CONCAT
    corners: list[tuple[int, ...]] = [()]
    if is_joined:
        dim = next(d for d, n in enumerate(parts[0].type.shape) if n != result.type.shape[d])
        starts = itertools.accumulate((part.type.shape[dim] for part in parts[:-1]), initial=0)
        corners = [(*[0] * dim, start) for start in starts]
    whole = result if is_joined else parts[0]
    sources = {
        at: _side(op, part, padded, is_joined) for at, part in zip(corners, parts, strict=True)
    }
    target = _side(op, result, padded, op.name == vectors.SLICE)
    yield Move(op, Trip.of(sources, target, whole.type, padded.allocator))
    for value in (*parts, result):
        yield from _relaxed(value, padded)


def _side(op: ir.Operation, value: Vector, padded: PaddedValues, is_part: bool = False) -> Side:
    kernel, shape = padded.ties.kernel, value.type.shape
    if value in padded.paddings:
        return Side(kernel, shape, Masking.of(value, padded))
    missing = _missing_layout(op, value)
    own = padded.layouts.known(value) or (None if padded.ties.layouts.of(value).pinned else missing)
    if not is_part:
        # A concatenation can go in strips only if their layout is known.
        is_joined = op.name == vectors.CONCAT and not padded.ties.layouts.of(value).requested
        return Side(
            kernel,
            shape,
            None,
            own or (layouts.WGMMA_LAYOUT if is_joined and not missing else None),
        )
    # JAX loads and stores only parts that divide the whole, but a masked transfer takes any.
    paddings, staging = [Padding(n, n) for n in shape], None if own else padded.staging(value)
    return Side(kernel, shape, Masking(paddings, own or missing or layouts.WGMMA_LAYOUT, staging))


def _own_side(
    op: ir.Operation, values: Sequence[ir.Value], number: int, stated: str, kernel: Kernel
) -> Side:
    """Where the op has one of its `values`. `inline_mgpu` has their layouts in `stated`."""
    value, layout = values[number], None
    if op.name == buffers.CUSTOM_PRIMITIVE:
        attribute = array_attribute(op, stated)[sum(map(is_vector, list(values)[:number]))]
        layout = layouts.TiledLayout.from_attribute(attribute)
    elif op.name not in (buffers.LOAD_TMEM, buffers.STORE_TMEM):
        layout = _missing_layout(op, value) or (
            layouts.WGMMA_LAYOUT if value in op.operands else None
        )
    return Side(kernel, value.type.shape, None, layout)


def _missing_layout(op: ir.Operation, value: Vector) -> layouts.TiledLayout | None:
    """For a shape to which inference has no tiled layout to offer."""
    shape = value.type.shape
    if has_default_tiled_layout(value.type):
        return None
    threads = math.gcd(WARPGROUP_THREADS, shape[-1])
    layout = default_layout(shape) or layouts.element_per_thread_layout(threads)
    if math.prod(shape) * layout.replication > WARPGROUP_THREADS * _MAX_ELEMENTS_PER_THREAD:
        raise Declined(
            f"the {pallas_name(op)} needs a {format_shape(shape)} value, which no register layout "
            "shares out well enough among the threads"
        )
    if "atomic_type" in op.attributes and layout.replication > 1:
        raise Declined(f"the atomic store of a {format_shape(shape)} value cannot skip padding")
    return layout


def _relaxed(value: Vector, padded: PaddedValues) -> Iterator[Step]:
    """The layouts of the boundary allow no optimized access, and repeat elements among threads."""
    for op in padded.ties.layouts.of(value).ends:
        yield DropOptimized(op)
        if op.name == buffers.VECTOR_STORE and value not in padded.paddings:
            yield Fence(op, padded.ties.kernel)


def _require_whole_tiles(op: ir.Operation, padded: PaddedValues) -> None:
    """JAX loads and stores only whole tiles of an operand."""
    memref = transferred(op)[1]
    buffer = padded.ties.kernel.buffer(memref)
    swizzle, view = padded.swizzles.get(buffer, min(SWIZZLES)), buffer.views[memref]
    if buffer in padded.ties.operands and not tiles.is_whole_tiles(buffer, view, swizzle):
        raise Declined(f"padded values go to or from a part of {buffer} that ends inside a tile")
