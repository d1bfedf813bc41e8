"""Moves elements to other threads, through staging memory."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Slow, slow_in_loop
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.values import boundary
from mosaic_passes.rewrites.fit.values.steps import Step
from mosaic_passes.rewrites.fit.values.trips import Side, Trip
from mosaic_passes.rewrites.layouts.demands import Layout
from mosaic_passes.rewrites.layouts.moves import Move, Shape
from mosaic_passes.rules.layout.wording import pallas_name

Conversion = Callable[[ir.Value], ir.Value]
_AVOIDED_BY = "slice or reshape the ref before the load, and load a value anew for each use"


@dataclasses.dataclass(frozen=True)
class Trips:
    """What to say of the ops for whose sake values pass through SMEM, once those ops are gone."""

    names: tuple[str, ...] = ()
    in_loop: Slow | None = None

    @classmethod
    def of(cls, ops: Iterable[ir.Operation]) -> "Trips":
        named = [(op, f"the {pallas_name(op)} on line {position(op).line}") for op in ops]
        slow = (
            slow_in_loop([op], f"values pass through SMEM for {n}", _AVOIDED_BY) for op, n in named
        )
        return cls(tuple(name for _, name in named), next(filter(None, slow), None))


@dataclasses.dataclass(frozen=True)
class Crossings:
    allocator: Allocator

    def conversion(self, type_: ir.VectorType, source: Layout, target: Layout) -> Conversion:
        if isinstance(source, TiledLayout) and isinstance(target, TiledLayout):
            before, after = (self._side(type_.shape, layout) for layout in (source, target))
            return Trip.of([((), before)], after, type_, self.allocator).take
        staging = Staging(self.allocator, type_.shape, type_.element_type)
        return lambda value: emit.layout_cast(staging.convert(value, None), target)

    def move(
        self,
        op: ir.Operation,
        moves: Sequence[Move],
        sources: Sequence[TiledLayout],
        result: TiledLayout,
    ) -> Step:
        """For any but a broadcast, whose operand can always be converted instead."""
        sides = list(map(self._side, (move.source for move in moves), sources))
        target = self._side(op.result.type.shape, result)
        return boundary.crossing(op, sides, target, self.allocator)

    def element(self, op: ir.Operation, layout: TiledLayout) -> Step:
        """For a `vector.extract` of a scalar, which every thread must get."""
        side = self._side(op.operands[0].type.shape, layout)
        return boundary.crossing(op, [side], None, self.allocator)

    def _side(self, shape: Shape, layout: TiledLayout) -> Side:
        return Side(self.allocator.kernel, shape, None, layout).with_own_addresses()
