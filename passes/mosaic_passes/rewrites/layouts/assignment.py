"""Chooses a layout for every group of values, without a search.

The ops that demand a layout decide first, and their neighbours follow. Of the rest the largest
value gets the layout that suits its shape, and its neighbours follow in their turn.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator

from jaxlib.mlir import ir

from mosaic_passes.ir import buffers, vectors
from mosaic_passes.ir.layouts import WGMMA_LAYOUT, TiledLayout
from mosaic_passes.ir.mma import MMA, WGMMA
from mosaic_passes.ir.ops import element_bits, integers_attribute, is_smem, is_transposed
from mosaic_passes.rewrites.layouts import demands
from mosaic_passes.rewrites.layouts.flow import Flow
from mosaic_passes.rewrites.layouts.moves import Move, Shape, is_move, moves_of
from mosaic_passes.rewrites.layouts.spreads import (
    WIDEST_VECTOR_BITS,
    Offset,
    Spread,
    best_deal,
    per_thread,
)

# A trip through SMEM is better than a layout that takes so many times the registers,
_WASTEFUL = 2
# unless they are this few.
_FEW_ELEMENTS = 8
_Offer = tuple[ir.Value, TiledLayout | None]


class Assignment:
    def __init__(
        self, flow: Flow, shape_of: Callable[[ir.Value], Shape] = lambda value: value.type.shape
    ) -> None:
        self._flow, self._shape_of = flow, shape_of
        self._layouts: dict[ir.Value, TiledLayout] = {}
        self._links = collections.defaultdict(list)
        for op in flow.ops:
            if is_move(op) or op.name == vectors.MULTI_REDUCTION:
                for value in flow.spread(vectors.vectors_of(op)):
                    self._links[flow.group(value)].append(op)
        transfers = (
            op for op in flow.ops if op.name in (buffers.VECTOR_LOAD, buffers.VECTOR_STORE)
        )
        self._transposed = {
            flow.group(value)
            for value, view in map(vectors.transferred, transfers)
            if is_smem(view.type) and is_transposed(view.type) and not flow.is_splat(value)
            if flow.bits(value) >= 8
        }
        for offers in self._demanded():
            self._settle(offers)
        groups = dict.fromkeys(map(flow.group, flow.values))
        for group in sorted(groups, key=lambda group: -math.prod(shape_of(group))):
            if group not in self._layouts:
                self._settle([(group, self._chosen(group))])

    def of(self, value: ir.Value) -> TiledLayout:
        """For a splat, one that suits its shape."""
        return self._known(value) or self._fresh(value)

    def _known(self, value: ir.Value) -> TiledLayout | None:
        return self._layouts.get(self._flow.group(value))

    def _demanded(self) -> Iterator[list[_Offer]]:
        """By precedence. An accumulator comes first, as nothing may convert it while in flight."""
        flow, kernel = self._flow, self._flow.kernel
        casts: list[_Offer] = [
            (op.result, TiledLayout.from_attribute(op.attributes["new_layout"]))
            for op in flow.ops
            if op.name == vectors.LAYOUT_CAST
        ]
        wishes = {flow.group(value): layout for value, layout in reversed(casts) if layout}
        yield _tiled(
            offer
            for name in (WGMMA, MMA, buffers.LOAD_TMEM, buffers.CUSTOM_PRIMITIVE)
            for op in flow.ops
            if op.name == name and op.results
            for offer in demands.of_results(
                op, kernel, wishes.get(flow.group(op.results[0]))
            ).items()
        )
        yield _tiled(
            (op.operands[number], layout)
            for op in flow.ops
            if op.operands
            for number, layout in demands.of_operands(
                op, kernel, wishes.get(flow.group(op.operands[0]))
            ).items()
        )
        yield casts

    def _settle(self, offers: list[_Offer]) -> None:
        pending = collections.deque(offers)
        while pending:
            value, layout = pending.popleft()
            if not layout or self._flow.is_splat(value) or self._known(value):
                continue
            if layout.tiles_shape(self._shape_of(value)):
                self._layouts[group := self._flow.group(value)] = layout
                for op in self._links[group]:
                    pending += self._implied(op)

    def _implied(self, op: ir.Operation) -> Iterator[_Offer]:
        """What follows for some of the op's values from the others."""
        if op.name == vectors.MULTI_REDUCTION:
            if layout := self._known(source := op.operands[0]):
                [dim] = integers_attribute(op, "reduction_dims")
                whole = reducible(layout, self._shape_of(source), element_bits(source.type))
                yield op.result, whole.without(dim)
            return
        for source, move in zip(op.operands, moves_of(op, self._shape_of), strict=True):
            before, after = self._known(source), self._known(op.result)
            if after and not before:
                pulled = move.pulled(after)
                is_smaller = math.prod(move.source) <= math.prod(move.result)
                yield source, pulled if is_smaller else self._unless_wasteful(source, pulled)
            elif before and not after and not move.new_dims:
                pushed = move.pushed(before, self._flow.bits(source))
                is_smaller = math.prod(move.result) <= math.prod(move.source)
                yield op.result, pushed if is_smaller else self._unless_wasteful(op.result, pushed)

    def _chosen(self, group: ir.Value) -> TiledLayout:
        """It follows a value that is broadcast to it or reduced from it, if that costs little."""
        for op in self._links[group]:
            small, move = self._smaller_neighbour(op, group)
            if move and (layout := self._known(small)):
                extended = move.pushed(layout, self._flow.bits(group))
                if chosen := self._unless_wasteful(group, extended):
                    return chosen
        return self._fresh(group)

    def _smaller_neighbour(self, op: ir.Operation, group: ir.Value) -> tuple[ir.Value, Move | None]:
        source, group_of = op.operands[0], self._flow.group
        if op.name == vectors.BROADCAST_IN_DIM and group_of(op.result) == group:
            return source, moves_of(op, self._shape_of)[0]
        if op.name == vectors.MULTI_REDUCTION and group_of(source) == group:
            [dim], shape = integers_attribute(op, "reduction_dims"), self._shape_of(op.result)
            steps = list(Move.in_place(shape).steps)
            return op.result, Move(shape, self._shape_of(source), [*steps[:dim], 0, *steps[dim:]])
        return source, None

    def _unless_wasteful(self, value: ir.Value, layout: TiledLayout | None) -> TiledLayout | None:
        shape = self._shape_of(value)
        most = max(_WASTEFUL * per_thread(self._fresh(value), shape), _FEW_ELEMENTS)
        return layout if layout and per_thread(layout, shape) <= most else None

    def _fresh(self, value: ir.Value) -> TiledLayout:
        shape = self._shape_of(value)
        if self._flow.group(value) in self._transposed and (layout := _in_matrices(shape)):
            return layout
        deal = best_deal(
            shape, value.type.shape[-1], self._flow.bits(value), grain=self._grain(value)
        )
        layout = deal.spread.layout(shape)
        assert layout
        return layout

    def _grain(self, value: ir.Value) -> list[int]:
        """Along each dimension, what divides all places at which its group is cut or joined."""
        edges = [self._shape_of(value)]
        for op in self._links[self._flow.group(value)]:
            if op.name in (vectors.SLICE, vectors.CONCAT, vectors.INSERT):
                edges += map(self._shape_of, vectors.vectors_of(op))
                edges += [integers_attribute(op, "offsets")] * (op.name != vectors.CONCAT)
        return [math.gcd(*sizes) for sizes in zip(*edges, strict=False)]


def _in_matrices(shape: Shape) -> TiledLayout | None:
    """A warp takes 8x8 elements at a time, which lie in different banks in either order."""
    if len(shape) != 2:
        return None
    if WGMMA_LAYOUT.tiles_shape(shape):
        return WGMMA_LAYOUT
    lanes = Spread.of(WGMMA_LAYOUT, (64, 8)).bits[:-2]
    options = [
        (Offset(0, 8), Offset(0, 16)),
        (Offset(1, 8), Offset(0, 8)),
        (Offset(1, 8), Offset(1, 16)),
    ]
    layouts = (Spread((*lanes, *warps), 1, 2).layout(shape) for warps in options)
    return next(filter(None, layouts), None)


def reducible(layout: TiledLayout, shape: Shape, bits: int) -> TiledLayout:
    """JAX reduces only with a tile of the value's rank, and in registers that are not too wide."""
    length = min(layout.vector_length, max(WIDEST_VECTOR_BITS // bits, 1))
    if len(layout.tiles[0]) == len(shape) and length == layout.vector_length:
        return layout
    spread = dataclasses.replace(Spread.of(layout, shape), vector_length=length)
    return spread.layout(shape) or layout


def _tiled(offers: Iterator[tuple[ir.Value, demands.Layout]]) -> list[_Offer]:
    return [(value, layout) for value, layout in offers if isinstance(layout, TiledLayout)]
