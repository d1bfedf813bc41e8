"""Gives values in registers their padded shape, and masks them where the padding would matter."""

import functools
from collections.abc import Callable, Iterable

from jaxlib.mlir import ir

from mosaic_passes.analysis.reductions import crosses_warps
from mosaic_passes.analysis.registers import IOTA, LAYOUT_CAST
from mosaic_passes.driver.state import PassState
from mosaic_passes.ir.buffers import VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import ancestors, attribute_value, element_bits, producer, uses
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit_mma import masks, reductions, vector_ops
from mosaic_passes.rewrites.fit_mma.axes import Padding
from mosaic_passes.rewrites.fit_mma.epilogues import can_be_cut, store_in_parts
from mosaic_passes.rewrites.fit_mma.register_layouts import Demand, RegisterLayouts
from mosaic_passes.rewrites.fit_mma.ties import Ties
from mosaic_passes.rewrites.fit_mma.value_transfers import ValueTransfers
from mosaic_passes.rewrites.fit_mma.vector_ops import transferred
from mosaic_passes.rewrites.own_scratch import give_each_warpgroup_scratch
from mosaic_passes.rewrites.pad_transfers.small_values import drop_optimized

# They turn zero into zero.
_KEEP_ZERO = {
    LAYOUT_CAST,
    *(
        f"arith.{name}"
        for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp")
    ),
}


class PaddedValues:
    """Creating it only plans."""

    def __init__(
        self,
        kernel: Kernel,
        allocator: Allocator,
        state: PassState,
        found: Ties,
        paddings: dict[ir.Value, list[Padding]],
        layouts: RegisterLayouts,
    ) -> None:
        """`paddings` has every vector that changes."""
        self._allocator, self._state = allocator, state
        self._paddings, self._layouts = paddings, layouts
        self._steps: list[Callable[[], object]] = []
        self._last_steps: list[Callable[[], None]] = []
        masked, self._tall_stores = [], []
        for op in (op for op in found.ops if op.name in (VECTOR_LOAD, VECTOR_STORE)):
            value, memref = transferred(op)
            is_operand = kernel.buffer(memref) in found.operands
            if value in paddings and not is_operand:
                masked.append(op)
                continue
            if layouts.is_outdated(value):
                self._steps.append(functools.partial(drop_optimized, op))
            if not is_operand and can_be_cut(op, kernel.buffer(memref)):
                self._tall_stores.append(op)
        self._transfers = ValueTransfers(kernel, allocator, state, masked, paddings, layouts)
        self._hoisted = [value.owner.operation for value in found.hoisted if value in paddings]
        self._root = kernel.root
        for op in (*self._hoisted, *found.ops):
            if any(value in paddings for value in (*op.operands, *op.results)):
                self._plan(op)
            if op.name == vector_ops.MULTI_REDUCTION:
                self._plan_scratch(op, kernel.warpgroups or 1)
        self._plan_layouts()

    def need_zeros(self, op: ir.Operation, operand: int, dim: int) -> None:
        """Plans that an operand of `op` is zero in the padding of one dimension."""
        source = value = op.operands[operand]
        while (maker := producer(source)) is not None and maker.name in _KEEP_ZERO:
            source = maker.operands[0]
        if dim not in self._transfers.zeroed.get(source, ()):
            self._plan_fill(op, operand, value, [dim], 0)

    def retype(self) -> None:
        for op in self._hoisted:
            _keep_shape_outside(op, self._root)
        for value, paddings in self._paddings.items():
            value.set_type(ir.VectorType.get([p.padded for p in paddings], value.type.element_type))
        for step in self._steps:
            step()

    def finish(self) -> None:
        """Replaces ops, so it comes once nothing else needs them."""
        for step in self._last_steps:
            step()
        for store in self._tall_stores:
            store_in_parts(store)
        self._transfers.apply()

    def _plan(self, op: ir.Operation) -> None:
        if op.name == "arith.constant":
            if not op.attributes["value"].is_splat:
                raise Declined("a constant with differing elements would need padding")
            self._steps.append(functools.partial(emit.resize_splat, op))
        elif op.name == vector_ops.SLICE:
            self._steps.append(functools.partial(_resize_slice, op))
        elif op.name == IOTA:
            padding = self._paddings[op.result][op.attributes["dimension"].value]
            if padding.interleave:
                self._last_steps.append(functools.partial(masks.renumber, op, padding))
        elif op.name in masks.DIVISIONS:
            self._plan_fill(op, 1, op.operands[1], range(op.result.type.rank), 1)
        elif op.name in (vector_ops.MULTI_REDUCTION, vector_ops.REDUCTION):
            dims = op.attributes["reduction_dims"] if op.name == vector_ops.MULTI_REDUCTION else [0]
            self._plan_fill(op, 0, op.operands[0], dims, masks.neutral_element(op))
        elif vector_ops.is_flattened_to_reduce(op):
            [use] = op.result.uses
            neutral = masks.neutral_element(use.owner.operation)
            self._plan_fill(op, 0, op.operands[0], range(op.operands[0].type.rank), neutral)
            self._last_steps.append(functools.partial(reductions.reduce_rows_first, op, neutral))

    def _plan_scratch(self, op: ir.Operation, warpgroups: int) -> None:
        """In its new layout, a value may be reduced across warps where the author's was not."""
        value, size = op.operands[0], attribute_value(op, "scratch_size")
        layout = self._layouts.known(value) if self._layouts.is_outdated(value) else None
        if size and layout and crosses_warps(op, layout, self._padded_shape(value)):
            blocks = {number: self._allocator.reserve(size) for number in range(1, warpgroups)}
            step = functools.partial(give_each_warpgroup_scratch, op, blocks)
            self._last_steps.append(step)

    def _plan_fill(
        self, op: ir.Operation, operand: int, value: ir.Value, dims: Iterable[int], filler: float
    ) -> None:
        paddings = self._paddings.get(value)
        padded = {
            d: paddings[d] for d in dims if paddings and paddings[d].padded > paddings[d].size
        }

        def fill() -> None:
            with ir.InsertionPoint(op), op.location:
                op.operands[operand] = masks.filled(op.operands[operand], padded, filler)

        if padded:
            self._steps.append(fill)

    def _padded_shape(self, value: ir.Value) -> list[int]:
        return [padding.padded for padding in self._paddings.get(value, ())] or value.type.shape

    def _plan_layouts(self) -> None:
        layouts = self._layouts
        for op in layouts.casts:
            shape, layout = self._padded_shape(op.result), layouts.known(op.result)
            if op.result in self._paddings and len(shape) > 1:
                layout = layouts.of(op.result, shape)
            if layout or op.result in self._paddings:
                self._last_steps.append(functools.partial(_recast, op, layout))
        for op in layouts.tmem_loads:
            if layout := layouts.known(op.results[0]):
                self._steps.append(functools.partial(_pin_result, op, layout))
        for demand in layouts.unmet:
            self._plan_conversion(demand)

    def _plan_conversion(self, demand: Demand) -> None:
        op, number, layout = demand
        value = op.operands[number]
        if element_bits(value.type) < 8:
            raise Declined("a padded value needs two layouts, and has no byte for each element")
        shape, source = self._padded_shape(value), self._layouts.known(value)
        staging = Staging(self._allocator, self._state, shape, value.type.element_type)
        assert source is not None

        def convert() -> None:
            with ir.InsertionPoint(op), op.location:
                pinned = emit.layout_cast(op.operands[number], source)
                op.operands[number] = staging.convert(pinned, layout)

        self._steps.append(convert)


def _keep_shape_outside(splat: ir.Operation, root: ir.Operation) -> None:
    if others := [use for use in uses(splat.result) if root not in ancestors(use[0])]:
        with ir.InsertionPoint(splat):
            copy = splat.clone()
        for user, number in others:
            user.operands[number] = copy.result


def _resize_slice(op: ir.Operation) -> None:
    sizes = op.result.type.shape[: len(op.attributes["sizes"])]
    op.attributes["sizes"] = ir.ArrayAttr.get(
        [ir.IntegerAttr.get(emit.integer(64), n) for n in sizes]
    )


def _pin_result(op: ir.Operation, layout: TiledLayout) -> None:
    with ir.InsertionPoint.after(op), op.location:
        pinned = emit.layout_cast(op.results[0], layout)
    op.results[0].replace_all_uses_except(pinned, pinned.owner.operation)


def _recast(op: ir.Operation, layout: TiledLayout | None) -> None:
    """Without a layout, inference derives one from the values around it."""
    if layout:
        op.attributes["new_layout"] = layout.to_attribute()
    else:
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
