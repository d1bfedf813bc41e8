"""Gives each op its operands in the layouts that it needs. Planning leaves the IR as it is."""

import dataclasses
import functools
from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir import buffers, vectors
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.mma import MMA, WGMMA
from mosaic_passes.ir.ops import ancestors, element_bits, integers_attribute, owner, producer
from mosaic_passes.ir.vectors import ARITHMETIC, LAYOUT_CAST, PASSING_ON, is_vector
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.layouts import demands
from mosaic_passes.rewrites.layouts.assignment import Assignment, reducible
from mosaic_passes.rewrites.layouts.crossings import Conversion, Crossings
from mosaic_passes.rewrites.layouts.demands import Layout
from mosaic_passes.rewrites.layouts.flow import Flow, erase_unused, uncast
from mosaic_passes.rewrites.layouts.memory import Transfer, is_only_stored, store_window
from mosaic_passes.rewrites.layouts.moves import Move, is_move, moves_of
from mosaic_passes.rewrites.layouts.reductions import REDUCTIONS, Scratch
from mosaic_passes.rewrites.layouts.renaming import Renaming, keep_lone_register_apart


@dataclasses.dataclass
class _Version:
    """A value in one layout."""

    value: ir.Value
    make: Conversion
    # It is made before this op. Without one, that is as soon as the value exists.
    before: ir.Operation | None
    users: list[tuple[ir.Operation, int]] = dataclasses.field(default_factory=list)


class Pinning:
    def __init__(self, flow: Flow, allocator: Allocator) -> None:
        self._flow, self._kernel, self._crossings = flow, flow.kernel, Crossings(allocator)
        self._assignment = Assignment(flow)
        asynchronous = flow.kernel.ops(WGMMA, buffers.LOAD_TMEM)
        self._in_flight = {flow.group(value) for op in asynchronous for value in op.results}
        # The layouts in which ops make their results, where that may not be their group's.
        self._made: dict[ir.Value, Layout] = {}
        self._versions: dict[object, _Version] = {}
        self._replacements: list[tuple[ir.Operation, Callable[[], object]]] = []
        # The slices that are stored straight from their operands, with the layouts of those.
        self._windows: dict[ir.Value, TiledLayout] = {}
        self._reductions: list[tuple[ir.Operation, TiledLayout]] = []
        # The ops for whose sake a value passes through SMEM.
        self.slow: list[ir.Operation] = []
        for op in flow.ops:
            self._plan(op)
        self._scratch = Scratch(self._reductions, allocator)

    def apply(self) -> None:
        self._scratch.apply()
        for version in self._versions.values():
            with _where(version), (version.before or owner(version.value)).location:
                made = version.make(version.value)
            for user, number in version.users:
                user.operands[number] = made
        for op, replace in self._replacements:
            with ir.InsertionPoint(op), op.location:
                replace()
        # The author's casts, and the loads and iotas that others have replaced.
        erase_unused(self._kernel)
        for op in self._kernel.ops(buffers.CUSTOM_PRIMITIVE):
            keep_lone_register_apart(op)

    def _plan(self, op: ir.Operation) -> None:
        layout_of, results = self._assignment.of, self._flow.spread(op.results)
        if op.name == LAYOUT_CAST:
            return
        if op.name in PASSING_ON or op.name in vectors.TERMINATORS:
            for number in _vector_operands(op):
                self._require(op, number, layout_of(_becomes(op, number)))
        elif op.name.startswith(ARITHMETIC):
            for number in _vector_operands(op) if results else ():
                self._require(op, number, layout_of(results[0]))
        elif is_move(op):
            self._plan_move(op)
        elif op.name in REDUCTIONS:
            self._plan_reduction(op)
        elif op.name == buffers.VECTOR_STORE and op.operands[0] in self._windows:
            store = functools.partial(store_window, op, self._windows[op.operands[0]], self._kernel)
            self._replacements.append((op, store))
        elif op.name == buffers.VECTOR_STORE:
            layout = self._present(op.operands[0])
            self._require(op, 0, layout)
            self._replacements.append((op, Transfer.of(op, layout, self._kernel).store))
        elif op.name == vectors.EXTRACT and not vectors.is_fill(op.operands[0]):
            self._require(op, 0, layout := self._present(op.operands[0]))
            self._replacements.append((op, self._crossings.element(op, layout).apply))
            self.slow.append(op)
        else:
            self._plan_other(op)

    def _plan_reduction(self, op: ir.Operation) -> None:
        type_ = op.operands[0].type
        layout = reducible(self._present(op.operands[0]), type_.shape, element_bits(type_))
        self._require(op, 0, layout)
        self._reductions.append((op, layout))
        if op.name == vectors.MULTI_REDUCTION:
            [dim] = integers_attribute(op, "reduction_dims")
            self._made[op.result] = layout.without(dim)
            self._require(op, 1, layout.without(dim))

    def _plan_move(self, op: ir.Operation) -> None:
        moves, result = moves_of(op, lambda value: value.type.shape), self._assignment.of(op.result)
        present = list(map(self._present, op.operands))
        pulled = [move.pulled(result) or own for move, own in zip(moves, present, strict=True)]
        for sources in [present] if is_only_stored(op) else [present, pulled]:
            if renaming := Renaming.of(moves, sources, result):
                is_in_flight = any(
                    self._flow.group(v) in self._in_flight for v in vectors.vectors_of(op)
                )
                if not (is_in_flight and _suits_jax(op, moves, {*sources, result})):
                    self._replacements.append((op, functools.partial(_rename, op, renaming)))
                break
        else:
            sources = present
            if is_only_stored(op):
                self._windows[op.result] = present[0]
            else:
                self._replacements.append(
                    (op, self._crossings.move(op, moves, sources, result).apply)
                )
                self.slow.append(op)
        for number, layout in enumerate(sources):
            self._require(op, number, layout)

    def _plan_other(self, op: ir.Operation) -> None:
        numbers = _vector_operands(op)
        present = self._present(op.operands[numbers[0]]) if numbers else None
        needed = demands.of_operands(op, self._kernel, present)
        for number in numbers:
            if number in needed or not vectors.is_fill(op.operands[number]):
                self._require(op, number, needed.get(number, self._present(op.operands[number])))
        if results := self._flow.spread(op.results):
            self._made |= demands.of_results(op, self._kernel, self._assignment.of(results[0]))
        if op.name == buffers.ASYNC_STORE_SMEM:
            slow = ir.BoolAttr.get(False)
            self._replacements.append((op, lambda: op.attributes.__setitem__("optimized", slow)))

    def _present(self, value: ir.Value) -> TiledLayout:
        made = self._made.get(uncast(value))
        return made if isinstance(made, TiledLayout) else self._assignment.of(value)

    def _require(self, op: ir.Operation, number: int, layout: Layout) -> None:
        if isinstance(layout, mosaic_gpu.WGSplatFragLayoutAttr):
            return
        value = uncast(op.operands[number])
        # A splat may lie outside the kernel, and a result in flight cannot be read before its wait.
        is_late = self._flow.is_splat(value) or self._flow.group(value) in self._in_flight
        key = value, layout, op.block if is_late else None
        if key not in self._versions:
            make = self._converter(op, value, layout)
            self._versions[key] = _Version(value, make, op if is_late else None)
        self._versions[key].users.append((op, number))

    def _converter(self, user: ir.Operation, value: ir.Value, layout: Layout) -> Conversion:
        maker = producer(value)
        name = maker.name if maker else None
        if self._flow.is_splat(value):
            return lambda splat: _spread_out(splat, layout, {})
        if maker and name == vectors.IOTA:
            return lambda _: emit.made_in(emit.keep_index(maker.clone().result), layout)
        own = self._made.get(value, self._assignment.of(value))
        if maker and name == buffers.VECTOR_LOAD:
            if isinstance(layout, TiledLayout):
                transfer = Transfer.of(maker, layout, self._kernel)
                return lambda _: transfer.load()
            load, cross = (
                self._converter(user, value, own),
                self._crossing(user, value, own, layout),
            )
            return lambda loaded: cross(load(loaded))
        # Inference has a choice for the result of an op that is neither elementwise nor replaced.
        is_open = name is not None and name.startswith("mosaic_gpu.") and name not in _SETTLED
        pin = functools.partial(emit.layout_cast, layout=own) if is_open else _same
        convert = _same if own == layout else self._crossing(user, value, own, layout)
        return lambda made: convert(pin(made))

    def _crossing(
        self, user: ir.Operation, value: ir.Value, own: Layout, layout: Layout
    ) -> Conversion:
        if (
            isinstance(own, TiledLayout)
            and isinstance(layout, TiledLayout)
            and (renaming := Renaming.of([Move.in_place(value.type.shape)], [own], layout))
        ):
            return renaming.take
        self.slow.append(user)
        return self._crossings.conversion(value.type, own, layout)


_SETTLED = {
    *vectors.MOVES,
    *PASSING_ON,
    buffers.CUSTOM_PRIMITIVE,
    WGMMA,
    MMA,
}


def _suits_jax(op: ir.Operation, moves: list[Move], used: set[TiledLayout]) -> bool:
    """Its own cuts touch no register, which matters for an accumulator that is in flight."""
    edges = [moves[0].result, *(move.source for move in moves), integers_attribute(op, "offsets")]
    is_cut = op.name in (vectors.SLICE, vectors.CONCAT, vectors.INSERT)
    return is_cut and len(used) == 1 and all(map(used.pop().tiles_shape, filter(None, edges)))


def _rename(op: ir.Operation, renaming: Renaming) -> None:
    emit.replace(op, renaming.take(*op.operands))


def _becomes(user: ir.Operation, number: int) -> ir.Value:
    """The result or the block argument that this operand is passed on as."""
    if user.name == "scf.condition":
        return list(ancestors(user))[1].results[number - 1]
    op = list(ancestors(user))[1] if user.name in vectors.TERMINATORS else user
    if op.name == "scf.while":
        return op.regions[0].blocks[0].arguments[number]
    return op.results[number - vectors.FOR_BOUNDS * (user.name == "scf.for")]


def _vector_operands(op: ir.Operation) -> list[int]:
    return [number for number, value in enumerate(op.operands) if is_vector(value)]


def _where(version: _Version) -> ir.InsertionPoint:
    if version.before:
        return ir.InsertionPoint(version.before)
    if maker := producer(version.value):
        return ir.InsertionPoint.after(maker)
    return ir.InsertionPoint.at_block_begin(ir.BlockArgument(version.value).owner)


def _same(value: ir.Value) -> ir.Value:
    return value


def _spread_out(splat: ir.Value, layout: Layout, done: dict[ir.Value, ir.Value]) -> ir.Value:
    """Repeats the arithmetic on splats in this layout, or inference would have to choose one."""
    if (splat := uncast(splat)) not in done:
        op = owner(splat)
        if op.name.startswith(ARITHMETIC) and (numbers := _vector_operands(op)):
            operands = {n: _spread_out(op.operands[n], layout, done) for n in numbers}
            done[splat] = emit.clone(op, operands).result
        else:
            done[splat] = emit.layout_cast(splat, layout)
    return done[splat]
