"""Moves all that a kernel keeps in TMEM into registers, and multiplies there."""

import dataclasses
from collections.abc import Iterator

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.outcomes import steps_of
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir import buffers, dialect, vectors
from mosaic_passes.ir.buffers import COPY_DATA, LOAD_TMEM
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import WGMMA_LAYOUT, TiledLayout
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import ancestors, in_order
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Outcome
from mosaic_passes.rewrites.fit.parts.reductions import reduce_like
from mosaic_passes.rewrites.retarget import wgmma_ops
from mosaic_passes.rewrites.retarget.from_tcgen05 import carrying, flags, scope, waiting, warps
from mosaic_passes.rewrites.retarget.from_tcgen05.barriers import Barriers
from mosaic_passes.rewrites.retarget.from_tcgen05.cells import Cell, Place, places_in, shared
from mosaic_passes.rewrites.retarget.from_tcgen05.marks import Marks
from mosaic_passes.rules.layout.layout_inference import REFUSED


@dataclasses.dataclass(eq=False)
class _Access:
    op: ir.Operation
    # By the number of the operand.
    places: dict[int, Place] = dataclasses.field(default_factory=dict)
    accumulates: flags.Accumulates = "always"


def replace_tmem(kernel: Kernel) -> Outcome:
    scope.require_plain_mmas(kernel)
    leftovers = scope.leftovers(kernel)
    accesses = _accesses(kernel)
    if warps.maps_with_tmem(kernel):
        # The driver then comes back for the rest.
        return warps.widen(kernel)
    scope.require_registers(kernel)
    _plan_mmas(kernel, accesses)
    barriers = Barriers(kernel)
    outcome = Outcome(_description(kernel, accesses))
    if _states_other_layouts(kernel):
        kernel.root.attributes[REFUSED] = ir.UnitAttr.get()
    marks, body = Marks(), kernel.root.regions[0].blocks[0]
    for access in accesses:
        with ir.InsertionPoint(access.op), access.op.location:
            _Replacer(marks, access).replace()
        access.op.erase()
    barriers.apply(marks)
    with ir.InsertionPoint.at_block_terminator(body):
        marks.wait()
    for op in reversed(leftovers):
        op.erase()
    tree = marks.within(body)
    waiting.place_waits(tree)
    carrying.carry(tree)
    return outcome


def _accesses(kernel: Kernel) -> list[_Access]:
    accesses = {op: _Access(op) for op in sorted(kernel.ops(*scope.ACCESSES), key=in_order)}
    for buffer in scope.buffers_in_use(kernel):
        for use, place in places_in(kernel, buffer):
            accesses[use.op].places[use.operand] = place
    return list(accesses.values())


def _plan_mmas(kernel: Kernel, accesses: list[_Access]) -> None:
    # For each op, the cells that it has touched so far in the text.
    touched: dict[ir.Operation | None, set[Cell]] = {}
    for access in accesses:
        scope.require_whole_warpgroups(kernel, op := access.op)
        if op.name == TCGEN05_MMA:
            access.accumulates, own = flags.accumulates(kernel, op), access.places[ACCUMULATOR]
            is_first = len(own.options) == 1 and touched.get(op.parent, set()).isdisjoint(own.reach)
            if access.accumulates == "later" and not (is_first and _is_apart(access)):
                access.accumulates = "unknown"
        for outer in ancestors(op):
            touched.setdefault(outer, set()).update(*(p.reach for p in access.places.values()))


def _is_apart(mma: _Access) -> bool:
    """Whether its LHS is no part of its accumulator."""
    lhs = mma.places.get(LHS)
    return not lhs or set(lhs.reach).isdisjoint(mma.places[ACCUMULATOR].reach)


class _Replacer:
    """Emits what one op on TMEM does, as marks of its cells."""

    def __init__(self, marks: Marks, access: _Access) -> None:
        self._marks, self._access, self._op = marks, access, access.op

    def replace(self) -> None:
        op = self._op
        if op.name == TCGEN05_MMA:
            self._multiply()
        elif op.name == LOAD_TMEM:
            op.results[0].replace_all_uses_with(loaded := self._load(0))
            for reduced in list(op.results)[1:]:
                reduced.replace_all_uses_with(reduce_like(op, loaded))
        else:
            value, place = op.operands[0], self._access.places[1]
            if op.name == COPY_DATA:
                value = mosaic_gpu.vector_load(value, optimized=False)
            self._marks.wait(place.reach)
            for columns in place.branches():
                for cell, part in _parts(place, columns, value):
                    self._marks.write(cell, carrying.settled(cell, part))

    def _load(self, number: int) -> ir.Value:
        place, type_ = self._access.places[number], self._op.operands[number].type
        self._marks.wait(cell for cell in place.reach if cell.forms)
        chosen = Cell(ir.VectorType.get(type_.shape, type_.element_type), range(0))
        for columns in place.branches():
            self._marks.write(chosen, self._joined(place, columns))
        return self._marks.read(chosen)

    def _joined(self, place: Place, columns: range) -> ir.Value:
        parts = []
        for cell in place.cells_in(columns):
            own, rows = shared(cell.columns, columns), cell.type.shape[0]
            corner = [0, own.start - cell.columns.start]
            parts.append(emit.vector_part(self._marks.read(cell), corner, [rows, len(own)]))
        return dialect.concatenate(parts, 1)

    def _multiply(self) -> None:
        op, marks, places = self._op, self._marks, self._access.places
        lhs, own, used = op.operands[LHS], places[ACCUMULATOR], list[object]()
        if LHS in places:
            # In a loop, the same registers get the next LHS.
            marks.wait([self._access])
            lhs, used = self._load(LHS), [self._access, *places[LHS].reach]
        # Only wgmmas of one shape queue up on an accumulator.
        marks.wait(cell for cell in own.reach if len(cell.forms) > 1)
        self._clear_unless_accumulating(own)
        for columns in own.branches():
            before = self._joined(own, columns)
            emit.ptx("wgmma.fence.sync.aligned;", convergent=True)
            wgmma = mosaic_gpu.WGMMAOp(before, lhs, op.operands[RHS])
            wgmma_ops.copy_marks(op, wgmma.operation)
            for cell, part in _parts(own, columns, wgmma.result):
                marks.write(cell, part)
            emit.ptx("wgmma.commit_group.sync.aligned;", convergent=True)
            marks.start([*own.cells_in(columns), *used], groups=1)
            if len(own.options) > 1:
                # Otherwise ptxas would wait after each instruction of the kernel's MMAs.
                marks.wait()

    def _clear_unless_accumulating(self, place: Place) -> None:
        op, accumulates = self._op, self._access.accumulates
        if accumulates == "never":
            self._clear(place, None)
        elif accumulates == "later" and (loop := op.parent):
            with ir.InsertionPoint(loop):
                start, end = list(loop.operands)[:2]
                runs = None if steps_of(loop) else arith.cmpi(arith.CmpIPredicate.slt, start, end)
                self._clear(place, runs)
        elif accumulates == "unknown":
            flag = op.operands[flags.ACCUMULATE_OPERAND]
            self._clear(place, arith.xori(flag, dialect.constant(flag.type, True)))

    def _clear(self, place: Place, condition: ir.Value | None) -> None:
        with emit.when(condition):
            self._marks.wait(place.reach)
            for columns in place.branches():
                for cell in place.cells_in(columns):
                    self._marks.write(cell, carrying.settled(cell, carrying.zeros(cell.type)))


def _parts(place: Place, columns: range, value: ir.Value) -> Iterator[tuple[Cell, ir.Value]]:
    for cell in place.cells_in(columns):
        yield (
            cell,
            emit.vector_part(value, [0, cell.columns.start - columns.start], cell.type.shape),
        )


def _states_other_layouts(kernel: Kernel) -> bool:
    """A value could go into TMEM in one layout and come out in another, which registers cannot."""
    casts = kernel.ops(vectors.LAYOUT_CAST)
    stated = {TiledLayout.from_attribute(op.attributes["new_layout"]) for op in casts}
    own = {WGMMA_LAYOUT, WGMMA_LAYOUT.without(0), WGMMA_LAYOUT.without(1)}
    return bool(stated - own or kernel.ops(buffers.CUSTOM_PRIMITIVE))


def _description(kernel: Kernel, accesses: list[_Access]) -> str:
    count = len(kernel.ops(TCGEN05_MMA))
    mmas = "the tcgen05_mma by a wgmma" if count == 1 else f"{count} tcgen05_mmas by wgmma"
    parts = [f"replaced {mmas}, and " * bool(count) + "moved what was in TMEM into registers"]
    if branching := [a for a in accesses if any(len(p.options) > 1 for p in a.places.values())]:
        parts.append(f"{scope.named(branching[0].op)} takes a branch for each start of its slice")
    return "; ".join(parts)
