"""Cuts the accesses of a buffer in TMEM into cells that coincide or are apart.

    MMAs     |   first   |  second  |            |   first   |  second  |
    load     |         all          |     ->     |   load    |   load   |  concatenated

A load of less than a cell takes all of that, and slices the value. An access whose start is known
only at run time first becomes a branch for each start that it can have.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import scf

from mosaic_passes.analysis import stages
from mosaic_passes.analysis.stages import stages_of
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir import dialect, vectors
from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import owner, producer
from mosaic_passes.ir.views import SUBVIEW, TMEM_LAYOUT_CAST
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, require_only, slow_in_loop
from mosaic_passes.rewrites.fit.buffers import tmem
from mosaic_passes.rewrites.fit.buffers.storage import require_indices_in_reach, start_of
from mosaic_passes.rules.memory import tmem_slice

_MAX_BRANCHES = 32
_ACCUMULATE_OPERAND = 3
_Box = tuple[range, ...]


def is_needed(buffer: Buffer) -> bool:
    """Whether the planner cannot take the buffer as it is."""
    if not any(access.op.name == TCGEN05_MMA for access in buffer.accesses):
        return any(tmem_slice.check_view(buffer, access.view) for access in buffer.accesses)
    return any(_is_awkward(buffer, access, dim) for access in buffer.accesses for dim in range(2))


def _is_awkward(buffer: Buffer, access: Access, dim: int) -> bool:
    if not tmem.is_partial(buffer, access.view, dim):
        return False
    mmas = [each for each in buffer.accesses if each.op.name == TCGEN05_MMA]
    if access in mmas or not mmas or not tmem.can_be_rounded_up(buffer, access, dim):
        return True
    # The padding of a pair's N would lie in the middle of a granule.
    is_paired = dim == 1 and any(Mma(each.op).product.collective for each in mmas)
    extent, each = access.view.extents[dim], stages_of(buffer, dim)
    run = math.gcd(extent.size, each.size // 2, *each.offsets(buffer, extent))
    return is_paired and run % tmem.GRANULES[1] != 0


def cut(buffer: Buffer, kernel: Kernel) -> Outcome | None:
    """None if that would change nothing."""
    require_only(buffer, (LOAD_TMEM, STORE_TMEM, TCGEN05_MMA))
    boxes = {access: _boxes(buffer, access) for access in buffer.accesses}
    edges = [_edges(buffer, boxes, dim) for dim in range(2)]
    awkward = {a: [_is_awkward(buffer, a, dim) for dim in range(2)] for a in buffer.accesses}

    def cells_of(access: Access, box: _Box) -> list[list[range]]:
        widened = (is_awkward and access.op.name == LOAD_TMEM for is_awkward in awkward[access])
        return list(map(_cells, box, edges, widened))

    changing = [
        access
        for access, each in boxes.items()
        if len(each) > 1 or cells_of(access, each[0]) != [[span] for span in each[0]]
    ]
    if not changing or len({access.op for access in changing}) < len(changing):
        return None
    for access in changing:
        require_indices_in_reach(access)
        for box in boxes[access] if access.op.name == TCGEN05_MMA else ():
            _require_cuttable(access, cells_of(access, box))
    what = f"the loads, stores and MMAs of {buffer} go in parts"
    edit = "give each MMA its own buffers in TMEM, and load and store all their rows at once"
    slow = slow_in_loop([access.op for access in changing], what, edit)
    for access in changing:

        def remake(box: _Box, access: Access = access) -> list[ir.Value]:
            return _remade(access, box, cells_of(access, box))

        op = access.op
        with ir.InsertionPoint(op), op.location:
            for old, new in zip(op.results, _dispatch(access, boxes[access], remake), strict=True):
                old.replace_all_uses_with(new)
        op.erase()
    return Outcome(f"cut the loads, stores and MMAs of {buffer} into parts", slow=slow)


def _boxes(buffer: Buffer, access: Access) -> list[_Box]:
    """What the access may cover."""
    spans = [
        [range(start, start + extent.size) for start in stages.starts(buffer, extent)]
        for extent in access.view.extents
    ]
    if not 0 < math.prod(map(len, spans)) <= _MAX_BRANCHES:
        raise Declined(f"too little is known of where a slice of {buffer} starts")
    return list(itertools.product(*spans))


def _edges(buffer: Buffer, boxes: dict[Access, list[_Box]], dim: int) -> list[int]:
    """A load that is widened to a cell races with nothing, as its writers cover all of that."""
    spans = (
        box[dim]
        for access, each in boxes.items()
        if access.op.name == TCGEN05_MMA or access.may_write
        for box in each
    )
    ends = {end for span in spans for end in (span.start, span.stop)}
    return sorted({0, buffer.type.shape[dim], *ends})


def _cells(span: range, edges: Sequence[int], is_widened: bool) -> list[range]:
    meeting = [(a, b) for a, b in itertools.pairwise(edges) if a < span.stop and span.start < b]
    if is_widened:
        return list(itertools.starmap(range, meeting))
    return [range(max(a, span.start), min(b, span.stop)) for a, b in meeting]


def _require_cuttable(mma: Access, cells: list[list[range]]) -> None:
    product, (rows, columns) = Mma(mma.op).product, map(len, cells)
    is_paired = product.collective and mma.operand == ACCUMULATOR and columns > 1
    if is_paired or (rows * columns > 1 and (product.sparse or product.scales)):
        raise Declined(f"a {product} cannot be cut there")


def _dispatch(
    access: Access, boxes: list[_Box], remake: Callable[[_Box], list[ir.Value]]
) -> list[ir.Value]:
    """Emits `remake` of the box that the access has at run time. The boxes come in order."""
    if len(boxes) == 1:
        return remake(boxes[0])
    dim = next(dim for dim in range(2) if boxes[0][dim] != boxes[-1][dim])
    starts = sorted({box[dim].start for box in boxes})
    middle, start = starts[len(starts) // 2], start_of(access.view.extents[dim])
    assert isinstance(start, ir.Value)
    types = [result.type for result in access.op.results]
    branch = emit.branch(Index(start).is_below(middle), types)
    if not types:
        branch.regions[1].blocks.append()
    for region, is_lower in zip(branch.regions, (True, False), strict=True):
        with ir.InsertionPoint(region.blocks[0]):
            half = [box for box in boxes if (box[dim].start < middle) == is_lower]
            scf.yield_(_dispatch(access, half, remake))
    return list(branch.results)


def _remade(access: Access, box: _Box, cells: list[list[range]]) -> list[ir.Value]:
    op, whole = access.op, outermost(access.view.value)

    def view(*cell: range) -> ir.Value:
        return emit.subview(whole, [span.start for span in cell], list(map(len, cell)))

    def place(cell: Sequence[range], origin: Sequence[range]) -> tuple[list[int], list[int]]:
        return [a.start - b.start for a, b in zip(cell, origin, strict=True)], list(map(len, cell))

    def load(*cell: range) -> ir.Value:
        value = emit.clone(op, {0: view(*cell)}).results[0]
        value.set_type(ir.VectorType.get(list(map(len, cell)), value.type.element_type))
        ends = zip(cell, box, strict=True)
        wanted = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in ends]
        return emit.vector_part(value, *place(wanted, cell))

    if op.name == LOAD_TMEM:
        bands = [dialect.concatenate([load(r, c) for c in cells[1]], 1) for r in cells[0]]
        return [dialect.concatenate(bands, 0)]
    for cell in itertools.product(*cells):
        if op.name == STORE_TMEM:
            emit.clone(op, {0: _part_of(op.operands[0], *place(cell, box)), 1: view(*cell)})
        else:
            emit.clone(op, {**_partners(access, *place(cell, box)), access.operand: view(*cell)})
    return []


def outermost(view: ir.Value) -> ir.Value:
    """All of its buffer, as far out as is in reach."""
    whole = view
    while (op := producer(view)) is not None and op.name in (SUBVIEW, TMEM_LAYOUT_CAST):
        view = op.operands[0]
        whole = view if op.name == SUBVIEW else whole
    return whole


def _part_of(value: ir.Value, offsets: list[int], sizes: list[int]) -> ir.Value:
    """JAX cannot slice a splat."""
    source = value
    while (op := producer(source)) is not None and op.name == vectors.LAYOUT_CAST:
        source = op.operands[0]
    if not vectors.is_fill(source):
        return emit.vector_part(value, offsets, sizes)
    fill = emit.clone(owner(source), {})
    fill.result.set_type(ir.VectorType.get(sizes, value.type.element_type))
    if fill.name == vectors.CONSTANT:
        emit.resize_splat(fill)
    return fill.result


def _partners(mma: Access, offsets: list[int], sizes: list[int]) -> dict[int, ir.Value]:
    """The other operands of the MMA that takes this part of its accumulator, or of its LHS."""

    def part(number: int, dim: int, along: int) -> ir.Value:
        value = mma.op.operands[number]
        starts, shape = [0, 0], list(value.type.shape)
        if sizes[along] != mma.view.extents[along].size:
            starts[dim], shape[dim] = offsets[along], sizes[along]
        return emit.subview(value, starts, shape)

    if mma.operand == ACCUMULATOR:
        return {LHS: part(LHS, 0, 0), RHS: part(RHS, 1, 1)}
    adds = {_ACCUMULATE_OPERAND: dialect.constant(emit.integer(1), 1)} if offsets[1] else {}
    return {ACCUMULATOR: part(ACCUMULATOR, 0, 0), RHS: part(RHS, 0, 1), **adds}
