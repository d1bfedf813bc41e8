"""One pattern for each op: which dimensions it ties together, and how it takes padded values.

A pattern blocks the axes along which it cannot take padding, and names its op as the obstacle. If
no plan then exists, the op goes to the boundary, where it gets values of the author's shape.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis.reductions import crosses_warps
from mosaic_passes.ir import buffers, vectors
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import WGMMA_LAYOUT, TiledLayout
from mosaic_passes.ir.mma import MMA, TCGEN05_MMA, WGMMA, Mma
from mosaic_passes.ir.ops import (
    attribute_value,
    enclosing,
    integer_attribute,
    integers_attribute,
    owner,
    uses,
    walk,
)
from mosaic_passes.ir.vectors import is_fill, is_vector, transferred, vectors_of
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit import products
from mosaic_passes.rewrites.fit.buffers import tmem_plan
from mosaic_passes.rewrites.fit.ties import Obstructed, Projection, Ties, obstacle
from mosaic_passes.rewrites.fit.values import boundary, in_flight, masks, steps, transfers
from mosaic_passes.rewrites.fit.values.padded import PaddedValues
from mosaic_passes.rewrites.fit.values.prints import MaskedPrint
from mosaic_passes.rewrites.fit.values.register_layouts import RegisterLayouts
from mosaic_passes.rewrites.fit.values.steps import Step
from mosaic_passes.rewrites.fit.values.trips import Trip

_BRANCHING = (
    *(transfers.MaskedLoad, transfers.MaskedStore, transfers.MaskedSend),
    *(MaskedPrint, boundary.Crossing),
)


class Pattern:
    """The base has no effect. It suits an op that ties nothing, and takes any shape."""

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        """Before the shapes are chosen."""

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterable[Step]:
        """What has to change besides the types of the op's values."""
        return ()


_PATTERNS: dict[str, Pattern] = {}


def pads(*names: str) -> Callable[[type[Pattern]], type[Pattern]]:
    """A name that ends in a dot stands for the ops of that dialect."""

    def register(pattern: type[Pattern]) -> type[Pattern]:
        _PATTERNS.update(dict.fromkeys(names, pattern()))
        return pattern

    return register


def pattern_of(op: ir.Operation) -> Pattern:
    dialect = op.name[: op.name.find(".") + 1]
    return _PATTERNS.get(op.name) or _PATTERNS.get(dialect) or _NO_PATTERN


def ops_with_data(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in walk(kernel.root) if _matters(op)]


def find_ties(
    kernel: Kernel,
    mmas: list[Mma],
    at_boundary: Collection[ir.Operation],
    ops: list[ir.Operation] | None = None,
) -> Ties:
    """Follows the data of `ops`, and by default of the whole kernel."""
    ties, ops = Ties(kernel, mmas, at_boundary), ops or ops_with_data(kernel)
    # The load of an operand is rewritten with its buffer, so it needs its padding.
    ties.unused = [op for op in vectors.unused(ops) if not _loads_an_operand(op, ties)]
    unused = set(ties.unused)
    ties.ops = [op for op in ops if op not in unused]
    ties.vectors = [value for op in ties.ops for value in _defined_by(op) if is_vector(value)]
    inside = set(ties.vectors)
    for value in dict.fromkeys(v for op in ties.ops for v in vectors_of(op) if v not in inside):
        if is_fill(value):  # The canonicalizer hoists constants out of the kernel.
            ties.ops.insert(0, owner(value))
            ties.vectors.append(value)
        else:
            users = (user for user, _ in uses(value))
            ties.block([value], "the values come from outside the kernel", *users)
    for op in sorted(ties.ops, key=lambda op: Mma(op) not in ties.mmas):
        if op not in at_boundary:
            pattern_of(op).tie(op, ties)
    moves = (vectors_of(op) for op in ties.ops if op.name in vectors.MOVES or op in at_boundary)
    for values in (*([value] for value in ties.vectors), *moves):
        if axes := ties.axes(value for value in values if not is_fill(value)):
            ties.flows.join(*axes)
    return ties


def plan_values(padded: PaddedValues) -> list[Step]:
    planned = list(_steps(padded))
    branching = {step.op for step in planned if isinstance(step, _BRANCHING)}
    return [*in_flight.plan(padded.ties.ops, branching), *planned]


def _steps(padded: PaddedValues) -> Iterator[Step]:
    for op in padded.ties.ops:
        is_apart = op in padded.ties.boundary
        yield from (boundary.plan if is_apart else pattern_of(op).plan)(op, padded)
    for op, number, layout in padded.layouts.unmet:
        source = padded.layouts.known(value := op.operands[number])
        assert source is not None
        yield steps.Convert(op, number, _conversion(value, source, layout, padded))
    for op, layout in padded.layouts.misplaced:
        wanted = padded.layouts.known(op.result)
        assert wanted is not None
        yield steps.ConvertResult(op, _conversion(op.result, layout, wanted, padded))
    yield from map(steps.Erase, padded.ties.unused)


def _conversion(
    value: ir.Value, source: TiledLayout, target: TiledLayout, padded: PaddedValues
) -> Callable[[ir.Value], ir.Value]:
    type_ = ir.VectorType.get(padded.layouts.shape_of(value), value.type.element_type)
    return Trip.between(type_, source, target, padded.allocator).take


def _matters(op: ir.Operation) -> bool:
    # Pallas lowers every store to a swap, and leaves the dead load to the canonicalizer.
    is_dead = op.name == buffers.VECTOR_LOAD and not uses(op.result)
    has_data = op.regions or op.name == TCGEN05_MMA or vectors_of(op)
    return bool(has_data) and not is_dead and not enclosing(op, buffers.CUSTOM_PRIMITIVE)


def _loads_an_operand(op: ir.Operation, ties: Ties) -> bool:
    return op.name == buffers.VECTOR_LOAD and ties.kernel.buffer(op.operands[0]) in ties.operands


def _defined_by(op: ir.Operation) -> list[ir.Value]:
    arguments = [a for region in op.regions for block in region for a in block.arguments]
    return [*op.results, *arguments]


class KeepTheShape(Pattern):
    """For every op that has no other pattern."""

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        ties.obstruct(op)


_NO_PATTERN = KeepTheShape()
pads(*vectors.TERMINATORS, "mosaic_gpu.print_layout")(Pattern)


@pads(TCGEN05_MMA, WGMMA, MMA)
class Multiply(Pattern):
    """The search chooses its shape, and `apply` cuts it into pieces."""

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        if (mma := Mma(op)) not in ties.mmas:
            ties.block(vectors_of(op), "an MMA that has another fault takes the values")
            return
        products.tie(mma, ties)


@pads(*vectors.PASSING_ON)
class PassOn(Pattern):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        for values in vectors.PASSING_ON[op.name](op):
            ties.same_shape(values)


@pads(*vectors.ARITHMETIC)
class ComputeOnJunk(Pattern):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        ties.same_shape(vectors_of(op))


@pads(*(f"arith.{kind}{sign}i" for kind in ("div", "rem", "ceildiv") for sign in "su"))
@pads("arith.floordivsi")
class DivideThePaddingByOne(ComputeOnJunk):
    """LLVM may assume that these never divide by zero."""

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterable[Step]:
        return padded.fill(op, 1, range(op.result.type.rank), 1)


@pads(vectors.CONSTANT)
class ResizeConstant(Pattern):
    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        if op.result in padded.paddings:
            if not ir.DenseElementsAttr(op.attributes["value"]).is_splat:
                raise Declined("a constant with differing elements would need padding")
            yield steps.ResizeSplat(op)


@pads(vectors.IOTA)
class RenumberIota(Pattern):
    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        paddings = padded.paddings.get(op.result)
        if paddings and (along := paddings[integer_attribute(op, "dimension")]).interleave:
            yield steps.Renumber(op, along)


@pads(vectors.LAYOUT_CAST)
class Recast(ComputeOnJunk):
    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        value, layouts = op.result, padded.layouts
        if value in padded.paddings and value.type.rank > 1:
            yield steps.Recast(op, layouts.of(value))
        elif value in padded.paddings or (layouts.is_affected(value) and layouts.known(value)):
            yield steps.Recast(op, layouts.known(value))


@pads(buffers.VECTOR_LOAD, buffers.VECTOR_STORE)
class GrowOrMask(Pattern):
    """The operand of an MMA grows with the value. Any other memory keeps the author's shape."""

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        if ties.kernel.buffer(transferred(op)[1]) in ties.operands:
            _tie_to_memory(op, ties)

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterable[Step]:
        return transfers.plan(op, padded)


@pads(buffers.ASYNC_STORE_SMEM)
class SendTheAuthorsElements(GrowOrMask):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        if ties.kernel.buffer(transferred(op)[1]) in ties.operands:
            ties.obstruct(op)


@pads(vectors.DEBUG_PRINT)
class PrintTheAuthorsElements(Pattern):
    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        if op.operands[0] in padded.paddings:
            yield MaskedPrint(op, transfers.Masking.of(op.operands[0], padded))


@pads(buffers.LOAD_TMEM, buffers.STORE_TMEM)
class GrowTmem(Pattern):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        if "reduce" in op.attributes:
            ties.block(op.results, "a load from TMEM reduces as it loads")
        else:
            tmem_plan.tie_transfer(op, ties)

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        # Inference would choose the layout without regard to those that are derived from it.
        is_affected = op.name == buffers.LOAD_TMEM and padded.layouts.is_affected(op.results[0])
        if is_affected and (layout := padded.layouts.known(op.results[0])):
            yield steps.PinResult(op, layout)


def _tie_to_memory(op: ir.Operation, ties: Ties) -> None:
    value, memref = transferred(op)
    for dim in range(value.type.rank):
        if ties.spans(memref, dim):
            ties.join((value, dim), (memref, dim))
        else:
            why = f"the values go to or from a part of {ties.kernel.buffer(memref)}"
            ties.axis(value, dim).block(why, op)
    ties.keep_in_order(memref)


@pads(vectors.SLICE, vectors.CONCAT, vectors.INSERT)
class PadAcrossTheCut(Pattern):
    """A slice keeps its place if the padding comes last, but the parts cannot grow.

    | part | part | junk |
    |        junk        |
    """

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        values = vectors_of(op)
        if len({value.type.rank for value in values}) > 1:
            ties.obstruct(op)
            return
        wholes = {vectors.SLICE: values[:1], vectors.INSERT: values[1:]}.get(op.name, [])
        ties.same_shape(wholes)
        for dim in range(op.result.type.rank):
            if len({value.type.shape[dim] for value in values}) == 1:
                ties.join(*((value, dim) for value in values))
                continue
            ties.obstruct(op, *((value, dim) for value in values if value not in wholes))
            for whole in wholes:
                ties.axis(whole, dim).keep_in_order(obstacle(op), op)

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        values, layouts = vectors_of(op), padded.layouts
        is_open = any(map(padded.is_reached, values)) and not padded.ties.layouts.decided
        if is_open and not self._cuts_between_tiles(op, layouts):
            raise Obstructed(op)
        if op.name == vectors.SLICE and op.result in padded.paddings:
            yield steps.ResizeSlice(op)

    def _cuts_between_tiles(self, op: ir.Operation, layouts: RegisterLayouts) -> bool:
        """JAX cuts and joins values of one layout, and only between its tiles."""
        values = vectors_of(op)
        edges = [*map(layouts.shape_of, values), *filter(None, [integers_attribute(op, "offsets")])]
        # Where only inference knows the layout, it takes one in which the cuts are possible.
        used = set(filter(None, map(layouts.of, values))) or {WGMMA_LAYOUT}
        return len(used) == 1 and all(map(used.pop().tiles_shape, edges))


@pads(vectors.BROADCAST, vectors.BROADCAST_IN_DIM)
class BroadcastJunk(Pattern):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        source, result = op.operands[0], op.result
        if not is_vector(source):
            return
        ties.reshaping.append(op)
        # JAX broadcasts only within a tile, and those of an MMA are matrices.
        if result.type.rank > 2 and ties.mmas and not is_fill(source):
            ties.obstruct(op)
            return
        for before, after in enumerate(vectors.broadcast_dims(op)):
            if source.type.shape[before] == result.type.shape[after]:
                ties.join((source, before), (result, after))
            else:
                ties.obstruct(op, (source, before))
        if op.name == vectors.BROADCAST_IN_DIM and result.type.rank == 2:
            # JAX merges the two broadcasts that `keepdims` leads to.
            first = owner(source) if owner(source).name == op.name else op
            if first.operands[0].type.rank == 1 and not is_fill(first.operands[0]):
                [dim] = integers_attribute(first, "broadcast_dimensions")
                ties.projections.append(Projection(first, result, first.operands[0], dim))


@pads(vectors.SHAPE_CAST)
class AddOrDropUnitDimensions(Pattern):
    """Also takes the flattening by which JAX reduces a matrix to a scalar."""

    def tie(self, op: ir.Operation, ties: Ties) -> None:
        ties.reshaping.append(op)
        if ties.mmas and vectors.is_flattened_to_reduce(op):
            return
        ends = op.operands[0], op.result
        before, after = ([(v, d) for d, n in enumerate(v.type.shape) if n > 1] for v in ends)
        if [v.type.shape[d] for v, d in before] != [v.type.shape[d] for v, d in after]:
            ties.obstruct(op)
            return
        for pair in zip(before, after, strict=True):
            ties.join(*pair)
        for value, dim in ((v, d) for v in ends for d, n in enumerate(v.type.shape) if n == 1):
            ties.obstruct(op, (value, dim))

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        is_flattening = padded.ties.mmas and vectors.is_flattened_to_reduce(op)
        if is_flattening and op.operands[0] in padded.paddings:
            [(reduction, _)] = uses(op.result)
            neutral = masks.neutral_element(reduction)
            yield from padded.fill(op, 0, range(2), neutral)
            yield steps.ReduceRowsFirst(op, neutral)


@pads(vectors.REDUCTION)
class FillWithNeutralElement(Pattern):
    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        if op.operands[0] in padded.paddings:
            element = op.operands[0].type.element_type
            # It may have no infinity. A rewrite of narrow arithmetic has normally widened it.
            if isinstance(element, ir.FloatType) and element.width <= 8:
                raise Obstructed(op)
            dims = integers_attribute(op, "reduction_dims") or [0]
            yield from padded.fill(op, 0, dims, masks.neutral_element(op))


@pads(vectors.MULTI_REDUCTION)
class ReduceAlongAxis(FillWithNeutralElement):
    def tie(self, op: ir.Operation, ties: Ties) -> None:
        source, reduced = op.operands[0], integers_attribute(op, "reduction_dims")
        kept = [dim for dim in range(source.type.rank) if dim not in reduced]
        for after, before in enumerate(kept):
            ties.join((source, before), (op.result, after))
        ties.same_shape((op.operands[1], op.result))
        ties.reshaping.append(op)
        if source.type.rank == 2 and len(kept) == 1:
            ties.projections.append(Projection(op, source, op.result, *kept))

    def plan(self, op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
        yield from super().plan(op, padded)
        # In its new layout, a value may be reduced across warps where the author's was not.
        value, size = op.operands[0], attribute_value(op, "scratch_size")
        layout = padded.layouts.known(value) if padded.layouts.is_outdated(value) else None
        if size and layout and crosses_warps(op, layout, padded.layouts.shape_of(value)):
            others = range(1, padded.ties.kernel.warpgroups or 1)
            yield steps.OwnScratch(op, {n: padded.allocator.reserve(size) for n in others})
