"""Cuts a TMEM buffer into cells: runs of columns that each write covers whole.

A cell becomes a value in registers. Each warpgroup counts columns from the first that it uses, so
warpgroups that each have a slice share one set of cells:

    buffer   | warpgroup 0: stage 0 | stage 1 | warpgroup 1: stage 0 | stage 1 |
    cells    |          0           |    1    |          0           |    1    |
"""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from mosaic_passes.analysis import stages
from mosaic_passes.analysis.formulas import formulas_of
from mosaic_passes.analysis.outcomes import outcomes
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import constant_value
from mosaic_passes.ir.views import Extent
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.retarget.from_tcgen05.flags import ACCUMULATE_OPERAND
from mosaic_passes.rewrites.retarget.from_tcgen05.scope import named, warpgroups_at

# Registers have no addresses, so each start that a slice may have takes a branch.
MOST_STARTS = 64


@dataclasses.dataclass(eq=False)
class Cell:
    type: ir.VectorType
    columns: range
    # The shapes and types of the MMAs that accumulate in it.
    forms: set[tuple[object, ...]] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Place:
    """What one operand of an op stands for."""

    extent: Extent
    # The columns that it may be, as the running warpgroup counts them.
    options: list[range]
    # For each warpgroup, the column that it counts from.
    origins: list[int]
    # All those of its buffer.
    cells: list[Cell]

    def cells_in(self, columns: range) -> list[Cell]:
        return [cell for cell in self.cells if shared(cell.columns, columns)]

    @property
    def reach(self) -> list[Cell]:
        return list(dict.fromkeys(cell for each in self.options for cell in self.cells_in(each)))

    def branches(self) -> Iterator[range]:
        """Gives each option in turn, and emits under the condition that it is the one."""
        *others, last = self.options
        point = ir.InsertionPoint.current
        start = self._start() if others else None
        for columns in others:
            with point:
                is_it = arith.cmpi(arith.CmpIPredicate.eq, start, emit.i32(columns.start))
                sides = [region.blocks[0] for region in two_way_branch(is_it).regions]
            with ir.InsertionPoint.at_block_begin(sides[0]):
                yield columns
            point = ir.InsertionPoint.at_block_begin(sides[1])
        with point:
            yield last

    def _start(self) -> ir.Value:
        start = sum((Index(emit.to_i32(v)) for v in self.extent.dynamic), Index(emit.i32(0)))
        return (start + Index(emit.warpgroup_index()).select(self._shifts)).value

    @property
    def _shifts(self) -> list[int]:
        return [self.extent.start - origin for origin in self.origins]


def two_way_branch(condition: ir.Value) -> ir.Operation:
    op = ir.Operation.create("scf.if", operands=[condition], regions=2)
    for region in op.regions:
        with ir.InsertionPoint(region.blocks.append()):
            scf.yield_([])
    return op


def shared(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def places_in(kernel: Kernel, buffer: Buffer) -> list[tuple[Access, Place]]:
    """Declines if data passes from one warpgroup to another."""
    spans = [(access, _spans(kernel, buffer, access)) for access in buffer.accesses]
    _require_private(buffer, spans)
    origins = [
        min((span.start for _, each in spans for span in each.get(number, ())), default=0)
        for number in range(kernel.warpgroups or 1)
    ]
    cells, places = list[Cell](), list[tuple[Access, Place]]()
    for access, each in spans:
        extent = access.view.extents[1]
        starts = sorted({s.start - origins[number] for number in each for s in each[number]})
        if len(starts) > MOST_STARTS:
            raise Declined(
                f"the slice of {buffer} in {named(access.op)} may start at any of {len(starts)} "
                "columns, and registers have no addresses"
            )
        # No warpgroup runs an op that has no start.
        options = [range(start, start + extent.size) for start in starts or [0]]
        places.append((access, Place(extent, options, origins, cells)))
    edges = {0, max(columns.stop for _, place in places for columns in place.options)}
    for access, place in places:
        edges.update(e for c in place.options for e in (c.start, c.stop) if access.may_write)
    for start, stop in itertools.pairwise(sorted(edges)):
        type_ = ir.VectorType.get([buffer.type.shape[0], stop - start], buffer.type.element_type)
        cells.append(Cell(type_, range(start, stop)))
    for access, place in places:
        for columns in place.options if access.op.name == TCGEN05_MMA and access.may_write else ():
            for cell in place.cells_in(columns):
                cell.forms.add(
                    (columns, *(access.op.operands[n].type.element_type for n in (1, 2)))
                )
    return places


def _spans(kernel: Kernel, buffer: Buffer, access: Access) -> dict[int, list[range]]:
    """For each warpgroup that may run it, the columns that it may be."""
    extent, found = access.view.extents[1], {}
    in_bounds = stages.starts(buffer, extent)
    for number in warpgroups_at(kernel, access.op):
        starts = {extent.start}
        for value in extent.dynamic:
            terms = outcomes(kernel, formulas_of(kernel).of(value), number * WARPGROUP_THREADS)
            if terms is None:
                starts = set(in_bounds)
                break
            starts = {start + term for start in starts for term in terms}
        last = buffer.type.shape[1] - extent.size
        legal = [start for start in starts if start in in_bounds and 0 <= start <= last]
        if starts and not legal:
            raise Declined(f"the slice in {named(access.op)} lies outside {buffer}")
        found[number] = [range(start, start + extent.size) for start in legal]
    return found


def _require_private(buffer: Buffer, spans: list[tuple[Access, dict[int, list[range]]]]) -> None:
    # By warpgroup and columns, one op that does so.
    writes, reads = (dict[tuple[int, range], ir.Operation]() for _ in range(2))
    for access, each in spans:
        op = access.op
        accumulates = (
            op.name == TCGEN05_MMA and constant_value(op.operands[ACCUMULATE_OPERAND]) != 0
        )
        for key in ((number, span) for number in each for span in each[number]):
            if access.may_write:
                writes.setdefault(key, op)
            if accumulates or not access.may_write:
                reads.setdefault(key, op)
    for (writer, written), (reader, read) in itertools.product(writes, reads):
        if writer != reader and shared(written, read):
            raise Declined(
                f"warpgroup {reader} reads {buffer} in {named(reads[reader, read])}, but warpgroup "
                f"{writer} writes it in {named(writes[writer, written])}, and registers are private"
            )
