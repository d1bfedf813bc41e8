"""The changes to single ops that a plan can hold."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import ClassVar

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import integers_attribute, uses
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Block
from mosaic_passes.rewrites.common.reduction_scratch import give_each_warpgroup_scratch
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.values import masks


class Stage(enum.IntEnum):
    # The values have their padded types, and the MMAs are still whole.
    EARLY = enum.auto()
    # The MMAs are split, and the loads and stores of padded buffers.
    LATE = enum.auto()
    # An `Epilogue` cannot see through a masked load, so those come last.
    TALL_STORES = enum.auto()
    MASKED_STORES = enum.auto()
    MASKED_LOADS = enum.auto()
    # No other step refers to an op any more.
    LAST = enum.auto()


@dataclasses.dataclass(frozen=True)
class Step:
    op: ir.Operation
    stage: ClassVar[Stage] = Stage.EARLY

    def apply(self) -> None:
        """Is called with the insertion point before `op`."""
        raise NotImplementedError


class Erase(Step):
    stage = Stage.LAST

    def apply(self) -> None:
        self.op.erase()


class DropOptimized(Step):
    def apply(self) -> None:
        emit.drop_optimized(self.op)


class ResizeSplat(Step):
    def apply(self) -> None:
        emit.resize_splat(self.op)


class ResizeSlice(Step):
    def apply(self) -> None:
        sizes = self.op.result.type.shape[: len(integers_attribute(self.op, "sizes"))]
        attributes = [ir.IntegerAttr.get(emit.integer(64), size) for size in sizes]
        self.op.attributes["sizes"] = ir.ArrayAttr.get(attributes)


@dataclasses.dataclass(frozen=True)
class Fill(Step):
    operand: int
    # By dimension.
    paddings: Mapping[int, Padding]
    filler: float

    def apply(self) -> None:
        operands = self.op.operands
        operands[self.operand] = masks.filled(operands[self.operand], self.paddings, self.filler)


@dataclasses.dataclass(frozen=True)
class PinResult(Step):
    layout: TiledLayout

    def apply(self) -> None:
        emit.wrap_uses(self.op.results[0], lambda value: emit.layout_cast(value, self.layout))


@dataclasses.dataclass(frozen=True)
class Convert(Step):
    operand: int
    to_layout: Callable[[ir.Value], ir.Value]

    def apply(self) -> None:
        self.op.operands[self.operand] = self.to_layout(self.op.operands[self.operand])


@dataclasses.dataclass(frozen=True)
class ConvertResult(Step):
    to_layout: Callable[[ir.Value], ir.Value]

    def apply(self) -> None:
        emit.wrap_uses(self.op.result, self.to_layout)


@dataclasses.dataclass(frozen=True)
class Recast(Step):
    # Without one, inference derives a layout from the values around it.
    layout: TiledLayout | None
    stage = Stage.LATE

    def apply(self) -> None:
        if self.layout:
            self.op.attributes["new_layout"] = self.layout.to_attribute()
        else:
            emit.replace(self.op, self.op.operands[0])


@dataclasses.dataclass(frozen=True)
class Renumber(Step):
    """Along an interleaved axis, an element's position is not its index."""

    padding: Padding
    stage = Stage.LATE

    def apply(self) -> None:
        emit.replace(self.op, masks.indices(self.op, self.padding))


@dataclasses.dataclass(frozen=True)
class OwnScratch(Step):
    # By warpgroup.
    blocks: Mapping[int, Block]
    stage = Stage.LATE

    def apply(self) -> None:
        give_each_warpgroup_scratch(self.op, self.blocks)


@dataclasses.dataclass(frozen=True)
class ReduceRowsFirst(Step):
    """JAX reduces a matrix to a scalar by flattening it, which no tiled layout allows."""

    neutral: float
    stage = Stage.LATE

    def apply(self) -> None:
        [(reduction, _)], matrix = uses(self.op.result), self.op.operands[0]
        column = ir.VectorType.get(matrix.type.shape[:1], matrix.type.element_type)
        kind, start = reduction.attributes["kind"], emit.splat(column, self.neutral)
        rows = vector.MultiDimReductionOp(kind, matrix, start, [1], loc=reduction.location)
        for name in ("offset", "scratch_size"):
            if name in reduction.attributes:
                rows.attributes[name] = reduction.attributes[name]
        emit.replace(self.op, rows.result)
