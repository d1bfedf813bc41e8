"""Hands an op values of the author's shape, where no pattern can give it padded ones.

    padded --masked store--> staging --load--> op --store--> staging --masked load--> padded
           [--------- unpad ---------]            [---------- pad ----------]

A slice, a concatenation, a reshape or a broadcast only moves elements, so the trip does its work.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref

from mosaic_passes.analysis.registers import has_default_tiled_layout
from mosaic_passes.hardware.product import ACCUMULATOR
from mosaic_passes.hardware.targets import SWIZZLES, WARPGROUP_THREADS
from mosaic_passes.ir import buffers, layouts, vectors
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import WGMMA, Mma
from mosaic_passes.ir.ops import (
    LOOPS,
    array_attribute,
    enclosing,
    format_shape,
    integer_attribute,
    integers_attribute,
    owner,
    string_attribute,
    uses,
)
from mosaic_passes.ir.vectors import Vector, is_vector, transferred
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined, Slow, slow_in_loop
from mosaic_passes.rewrites.common.staging import Staging, fence_store, narrowed
from mosaic_passes.rewrites.fit.values.padded import PaddedValues
from mosaic_passes.rewrites.fit.values.steps import DropOptimized, Step
from mosaic_passes.rewrites.fit.values.transfers import Masking, any_layout
from mosaic_passes.rewrites.fit.values.trips import Side, Trip
from mosaic_passes.rules.layout.wording import pallas_name

# On an op that a rewrite has added: what the author would call it.
STANDS_FOR = "mosaic_opt.stands_for"
# The elements in all threads together. JAX unrolls the code for each, and compiles more slowly.
_MAX_HELD = 1024 * WARPGROUP_THREADS
_BROADCASTS = vectors.BROADCAST, vectors.BROADCAST_IN_DIM
_RESHAPING = vectors.SHAPE_CAST, vectors.EXTRACT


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
        op, operands = self.op, list(self.op.operands)
        if op.name == vectors.INSERT:
            operands.reverse()
        is_put_back = op.name == vectors.INSERT and owner(op.operands[0]).name == WGMMA
        if is_put_back or (op.name == vectors.SLICE and _is_accumulator(op.result)):
            _await_wgmmas()
        emit.replace(op, self.trip.take(*operands, reshaped=op.name in _RESHAPING))


def _is_accumulator(value: Vector) -> bool:
    return any((user.name, number) == (WGMMA, ACCUMULATOR) for user, number in uses(value))


def _await_wgmmas() -> None:
    """Pallas slices an accumulator for a `wgmma`, and puts the part back, while it is in flight."""
    emit.ptx("wgmma.commit_group.sync.aligned;", convergent=True)
    emit.ptx("wgmma.wait_group.sync.aligned 0;", convergent=True)


class ReadElement(Crossing):
    def apply(self) -> None:
        [(_, source)], staging = self.trip.sources, self.trip.staging
        source.store(source.prepared(self.op.operands[0]), staging)
        ones = (tile := staging.view()).type.shape
        cell = emit.subview(tile, [0] * len(ones), ones, drop=range(len(ones)))
        emit.replace(self.op, narrowed(memref.load(cell, []), self.op.result.type))


@dataclasses.dataclass(frozen=True)
class Fence(Step):
    """Threads that repeat an element must not overwrite it while one still has to read it."""

    kernel: Kernel

    def apply(self) -> None:
        fence_store(self.op, self.kernel)


def described(ops: Iterable[ir.Operation]) -> str:
    names = (
        string_attribute(op, STANDS_FOR) if STANDS_FOR in op.attributes else pallas_name(op)
        for op in ops
    )
    return f"the values of the {' and the '.join(dict.fromkeys(names))} pass through SMEM"


def slow_way(steps: Iterable[Step]) -> Slow | None:
    ops = [step.op for step in steps if isinstance(step, Crossing) and enclosing(step.op, *LOOPS)]
    return slow_in_loop(
        ops,
        described(ops),
        "move that op out of the loop, or give the MMA a shape that needs no padding",
    )


def plan(op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
    values = vectors.vectors_of(op)
    if op.name in vectors.MOVES and any(map(padded.is_reached, values)):
        yield from _plan_move(op, padded)
        return
    if not any(value in padded.paddings for value in values):
        return
    if op.name in (*vectors.LOADS, *vectors.STORES):
        _require_whole_tiles(op, padded)
        yield DropOptimized(op)
    for number, value in enumerate(op.operands):
        if value in padded.paddings:
            own = _own_side(op, op.operands, number, "in_layouts", padded.ties.kernel)
            yield Unpad(
                op,
                Trip.of([((), _side(op, value, padded))], own, value.type, padded.allocator),
                number,
            )
    for number, value in enumerate(op.results):
        if value in padded.paddings:
            own = _own_side(op, op.results, number, "out_layouts", padded.ties.kernel)
            trip = Trip.of([((), own)], _side(op, value, padded), value.type, padded.allocator)
            yield Pad(op, trip, number, value.type)
    for result in filter(is_vector, op.results):
        yield from _relaxed(result, padded)


def _plan_move(op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
    is_whole = op.name in (vectors.SHAPE_CAST, *_BROADCASTS)
    sources = [_side(op, value, padded, is_part=not is_whole) for value in op.operands]
    target = _side(op, op.result, padded, op.name in _BROADCASTS) if is_vector(op.result) else None
    yield crossing(op, sources, target, padded.allocator)
    for value in vectors.vectors_of(op):
        yield from _relaxed(value, padded)


def crossing(
    op: ir.Operation, sources: Sequence[Side], target: Side | None, allocator: Allocator
) -> Crossing:
    """Replaces an op that moves elements. It has a source for each operand; a scalar no target."""
    first, corner, shape = sources[0], _corner(op), list(target.shape if target else ())
    placed: list[tuple[Sequence[int], Side]]
    if op.name in (vectors.SLICE, vectors.EXTRACT):
        shape = [*[1] * (len(first.shape) - len(shape)), *shape]
        starts = itertools.zip_longest(corner, shape, fillvalue=0)
        window = [range(start, start + size) for start, size in starts]
        placed = [([], dataclasses.replace(first, window=window))]
    elif op.name == vectors.INSERT:
        placed = [([], sources[1]), (corner, first)]
    elif op.name == vectors.CONCAT:
        dim = integer_attribute(op, "dimension")
        ends = itertools.accumulate((side.shape[dim] for side in sources), initial=0)
        placed = [([*[0] * dim, start], side) for start, side in zip(ends, sources, strict=False)]
    else:
        placed, shape = [([], first)], list(first.shape)
    element = op.operands[0].type.element_type
    if target is None:
        return ReadElement(op, Trip(placed, Staging(allocator, shape, element), first))
    if op.name in _BROADCASTS:
        target = dataclasses.replace(target, dims=_repeated(op))
    return Move(op, Trip.of(placed, target, ir.VectorType.get(shape, element), allocator))


def _corner(op: ir.Operation) -> list[int]:
    return integers_attribute(op, "offsets") or integers_attribute(op, "static_position")


def _repeated(op: ir.Operation) -> list[int | None]:
    """Of a broadcast: the result's dimension for each of the operand's, or None for a size of 1."""
    sizes = zip(op.operands[0].type.shape, vectors.broadcast_dims(op), strict=True)
    return [dim if size > 1 else None for size, dim in sizes]


def _side(op: ir.Operation, value: Vector, padded: PaddedValues, is_part: bool = False) -> Side:
    kernel, shape = padded.ties.kernel, value.type.shape
    if value in padded.paddings or (len(shape) > 2 and padded.layout_of(value)):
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
    staging = None if own else padded.staging(value)
    return Side(kernel, shape, Masking(padded.of(value), own or any_layout(shape), staging))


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
    layout = any_layout(shape)
    most = 1 if "atomic_type" in op.attributes else _MAX_HELD // math.prod(shape)
    if layout.replication > max(most, 1):
        raise Declined(
            f"the {pallas_name(op)} needs a {format_shape(shape)} value, which no register layout "
            "shares out well enough among the threads"
        )
    return layout


def _relaxed(value: Vector, padded: PaddedValues) -> Iterator[Step]:
    """The layouts of the boundary allow no optimized access, and repeat elements among threads."""
    for op in padded.ties.layouts.of(value).ends:
        yield DropOptimized(op)
        if op.name == buffers.VECTOR_STORE and value not in padded.paddings:
            yield Fence(op, padded.ties.kernel)


def _require_whole_tiles(op: ir.Operation, padded: PaddedValues) -> None:
    """JAX loads and stores only whole tiles of an operand."""
    tile = transferred(op)[1]
    buffer = padded.ties.kernel.buffer(tile)
    swizzle, view = padded.swizzles.get(buffer, min(SWIZZLES)), buffer.views[tile]
    if buffer in padded.ties.operands and not tiles.is_whole_tiles(buffer, view, swizzle):
        raise Declined(f"padded values go to or from a part of {buffer} that ends inside a tile")
