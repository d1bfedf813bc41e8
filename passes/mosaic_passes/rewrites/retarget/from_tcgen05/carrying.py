"""Turns the reads and writes of cells into values, which loops and branches pass on.

A loop or a branch carries a cell only if it writes it, and something may read that later.
"""

import functools
from collections.abc import Iterable

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import scf
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.ops import BRANCHES
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.from_tcgen05.cells import Cell
from mosaic_passes.rewrites.retarget.from_tcgen05.marks import Mark, Nest, Read, Write
from mosaic_passes.rewrites.retarget.rebuilding import rebuild

_Values = dict[Cell, ir.Value]


def carry(marks: list[Mark]) -> None:
    carrier = _Carrier()
    carrier.live_before(marks, frozenset())
    carrier.through(marks, {})


def zeros(type_: ir.VectorType) -> ir.Value:
    return emit.broadcast(emit.splat(type_.element_type, 0), type_.shape)


def settled(cell: Cell, value: ir.Value) -> ir.Value:
    """Keeps LLVM from computing an accumulator's first value after the `wgmma.fence`."""
    return mosaic_gpu.OptimizationBarrierOp([value]).results[0] if cell.forms else value


class _Carrier:
    def __init__(self) -> None:
        # What each nest takes into its next step, and what it gives as its results.
        self._carried: dict[Nest, tuple[list[Cell], list[Cell]]] = {}
        self._written = functools.cache(self._written_in)

    def _written_in(self, mark: Mark) -> list[Cell]:
        if not isinstance(mark, Nest):
            return [mark.cell] if isinstance(mark, Write) else []
        inner = (each for region in mark.regions for each in region)
        return list(dict.fromkeys(cell for each in inner for cell in self._written(each)))

    def live_before(self, marks: list[Mark], live: frozenset[Cell]) -> frozenset[Cell]:
        for mark in reversed(marks):
            if isinstance(mark, Nest):
                live = self._live_before_nest(mark, live)
            elif isinstance(mark, Read):
                live |= {mark.cell}
            elif isinstance(mark, Write):
                live -= {mark.cell}
        return live

    def _live_before_nest(self, nest: Nest, after: frozenset[Cell]) -> frozenset[Cell]:
        def among(live: frozenset[Cell]) -> list[Cell]:
            return [cell for cell in self._written(nest) if cell in live]

        if nest.op.name in BRANCHES:
            self._carried[nest] = [], among(after)
            return frozenset().union(*(self.live_before(each, after) for each in nest.regions))
        # A `for` is a `while` whose first region is empty.
        test, body = [[], *nest.regions][-2:]
        at_top = frozenset[Cell]()
        while True:
            at_test = after | self.live_before(body, at_top)
            if (wider := self.live_before(test, at_test)) == at_top:
                self._carried[nest] = among(at_top), among(at_test)
                return at_top
            at_top = wider

    def through(self, marks: list[Mark], values: _Values) -> _Values:
        values = dict(values)
        for mark in marks:
            if isinstance(mark, Nest):
                self._through_nest(mark, values)
            elif isinstance(mark, Read):
                emit.replace(mark.op, *_current([mark.cell], values, mark.op))
            elif isinstance(mark, Write):
                values[mark.cell] = mark.op.operands[0]
                mark.op.erase()
        return values

    def _through_nest(self, nest: Nest, values: _Values) -> None:
        op, (taken, given) = nest.op, self._carried[nest]
        initial = _current(taken, values, op)
        # The arguments of each region, and what it ends with.
        signatures = [(taken, given), (given, taken)]
        if op.name in BRANCHES:
            signatures = [([], given)] * len(op.regions)
        for region, marks, (starts, ends) in zip(
            op.regions, nest.regions, signatures, strict=False
        ):
            if not region.blocks:
                with ir.InsertionPoint(region.blocks.append()), op.location:
                    scf.yield_([])
            block = region.blocks[0]
            arguments = {cell: block.add_argument(cell.type, op.location) for cell in starts}
            at_end = self.through(marks, values | arguments)
            if ends:
                last = block.operations[len(block.operations) - 1].operation
                rebuild(last, [*last.operands, *_current(ends, at_end, last)], [])
        if taken or given:
            types = [cell.type for cell in given]
            results = rebuild(op, [*op.operands, *initial], list(op.results), types)
            values.update(zip(given, results, strict=True))


def _current(cells: Iterable[Cell], values: _Values, user: ir.Operation) -> list[ir.Value]:
    """What has never been written may hold anything."""
    with ir.InsertionPoint(user), user.location:
        return [values[c] if c in values else settled(c, zeros(c.type)) for c in cells]
