"""What fitting does to the scales and the sparse metadata of an MMA.

Where they only lack rows, they come to span all lanes of TMEM. For anything else they are rebuilt.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS, Product
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import buffers
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import format_shape, is_tmem, round_up
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined, Slow, require_sole_owner, slow_in_loop
from mosaic_passes.rewrites.fit.axes import Axis, Padding
from mosaic_passes.rewrites.fit.buffers import side_stores, side_tiles, tmem
from mosaic_passes.rewrites.fit.buffers.sides import Reading, RebuiltSide
from mosaic_passes.rewrites.fit.choose import side_limits
from mosaic_passes.rewrites.fit.choose.choice import Choice, Fit
from mosaic_passes.rewrites.fit.copies import metadata
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rules.memory import tmem_slice

# They follow the accumulator, the LHS, the RHS and the flag to accumulate.
_FIRST_SIDE_OPERAND = 4
_M, _N, _K = range(3)


class _Side(NamedTuple):
    """One side operand of an MMA."""

    number: int
    value: ir.Value
    buffer: Buffer
    reading: Reading
    # Whether its rows are M or N, and how many elements of K a column stands for.
    along: int
    depth: int


@dataclasses.dataclass
class SidePlan:
    # By the MMA's place in the plan. An op's hash changes with its operands.
    sides: dict[int, list[_Side]] = dataclasses.field(default_factory=dict)
    # They come to span all lanes of TMEM, and keep their layout.
    heightened: list[Buffer] = dataclasses.field(default_factory=list)
    metadata_copies: list[metadata.RepeatedCopy] = dataclasses.field(default_factory=list)
    rebuilt: dict[Buffer, RebuiltSide] = dataclasses.field(default_factory=dict)

    @property
    def slow(self) -> Slow | None:
        """To be asked before the plan is applied."""
        copies = [copy for storage in self.rebuilt.values() for copy in storage.gathering]
        what = "threads rearrange the scales or the sparse metadata on their way to TMEM"
        edit = f"give the MMA a legal K, and scales or metadata in whole tiles of {TMEM_LANES} rows"
        return slow_in_loop(copies, what, edit)

    def apply(self) -> None:
        for buffer in self.heightened:
            tmem.make_full_height(buffer, None)
        for repeated in self.metadata_copies:
            repeated.apply()
        for storage in self.rebuilt.values():
            storage.replace_copies()

    def of_piece(self, place: int, *corner: tuple[int, int]) -> dict[int, ir.Value]:
        """By number, the operands that change for the piece with this start and size in M, N, K."""
        operands = {}
        for number, value, buffer, reading, along, depth in self.sides.get(place, ()):
            start, size = (each // depth for each in corner[_K])
            if storage := self.rebuilt.get(buffer):
                operands[number] = storage.piece(value, reading, corner[along], (start, size))
            else:
                operands[number] = emit.subview(value, (0, start), (value.type.shape[0], size))
        return operands


def paddings(mmas: list[Mma], choice: Choice, ties: Ties) -> Choice:
    """A sparse LHS stores half of K, so its columns are an axis of their own."""
    added: dict[Axis, Padding] = {}
    for mma in (mma for mma in mmas if mma.product.sparse):
        axis, k = ties.axis(mma.operand(LHS), 1), choice.padding(ties.axis(mma.operand(RHS), 0))
        padding = Padding(axis.size, k.padded // 2)
        if padding.changes and axis.blocker:
            raise Declined(f"K cannot be padded, because {axis.blocker}", axis.obstacles)
        if added.setdefault(axis, choice.paddings.get(axis, padding)) != padding:
            raise Declined("MMAs that share operands have no legal shape in common")
    return Choice(added)


def plan(mmas: list[Mma], choice: Choice, ties: Ties, allocator: Allocator) -> SidePlan:
    planned = SidePlan()
    readers: dict[Buffer, list[_Side]] = collections.defaultdict(list)
    unfit: set[Buffer] = set()
    for place, (mma, fit) in enumerate(zip(mmas, choice.fits, strict=True)):
        planned.sides[place] = sides = list(_sides_of(mma, fit, choice, ties))
        for side in sides:
            readers[side.buffer].append(side)
            if not _suits(side, mma.product, fit):
                if fit.m[0] < TMEM_LANES:
                    raise Declined(f"a pair reads these scales only with M={TMEM_LANES}")
                unfit.add(side.buffer)
    for buffer, sides in readers.items():
        if buffer in planned.heightened:
            continue
        if not (buffer in unfit or side_stores.needs_rebuilding(buffer)) and _heighten(
            planned, sides, mmas, unfit, allocator
        ):
            continue
        if len(sides) < sum(access.op.name == TCGEN05_MMA for access in buffer.accesses):
            raise Declined(f"{buffer} would grow, and an MMA that cannot be fitted uses it too")
        values: dict[Reading, list[ir.Value]] = collections.defaultdict(list)
        for side in sides:
            values[side.reading].append(side.value)
        unfit.add(buffer)
        planned.rebuilt[buffer] = RebuiltSide(allocator, buffer, values)
    return planned


def _sides_of(mma: Mma, fit: Fit, choice: Choice, ties: Ties) -> Iterator[_Side]:
    product = mma.product
    forms = []
    if product.scales:
        block = side_limits.scale_block(product)
        assert block
        forms += [(side_tiles.SCALES, along, block) for along in (_M, _N)]
    if product.sparse:
        format_ = side_tiles.MIXED_METADATA if product.lhs.bits >= 16 else side_tiles.METADATA
        forms.append((format_, _M, product.k // mma_limits.metadata_columns(product)))
    for number, (format_, along, depth) in enumerate(forms, _FIRST_SIDE_OPERAND):
        value = mma.operand(number)
        rows = choice.padding(ties.axis(mma.operand(ACCUMULATOR), along))
        columns = Padding(math.ceil(product.k / depth), sum(fit.k) // depth)
        reading = Reading(format_, tuple(value.type.shape), rows, fit.cuts[along], columns)
        _require_enough(reading)
        yield _Side(number, value, ties.kernel.buffer(value), reading, along, depth)


def _require_enough(reading: Reading) -> None:
    """It may have rows to spare, and columns up to the end of a tile."""
    needed, format_ = (reading.rows.size, reading.columns.size), reading.format
    widths = needed[1], round_up(needed[1], format_.columns)
    if len(reading.shape) != 2 or reading.shape[0] < needed[0] or reading.shape[1] not in widths:
        raise Declined(
            f"it needs {format_shape(needed)} {format_.name}, not {format_shape(reading.shape)}"
        )


def _suits(side: _Side, product: Product, fit: Fit) -> bool:
    """Whether the operand serves as it is, once it has at least the rows of one tile."""
    buffer, (format_, (rows, columns), padding, pieces, width) = side.buffer, side.reading
    height = max(rows, TMEM_LANES)
    if len(pieces) > 1 or padding.interleave or width.changes or columns != width.size:
        return False
    if height % TMEM_LANES or height < pieces[0] or (side.along == _M and height > TMEM_LANES):
        return False
    copies = [access for access in buffer.accesses if access.may_write]
    if any(copy.view.value.type.shape[1] % format_.columns for copy in copies):
        return False
    if side.along == _N and product.collective:
        is_half = fit.m[0] < TMEM_LANES
        if any(side_tiles.is_paired(copy.op.operands[0]) != is_half for copy in copies):
            return False
    if buffer.type.shape[0] > TMEM_LANES and len(fit.k) > 1:
        return False
    return rows < TMEM_LANES or not any(
        tmem_slice.check_view(buffer, a.view) for a in buffer.accesses
    )


def _heighten(
    planned: SidePlan, sides: list[_Side], mmas: list[Mma], unfit: set[Buffer], allocator: Allocator
) -> bool:
    """Plans for a buffer to span all lanes, if its MMAs need that. Says whether that will do."""
    kernel, buffer = allocator.kernel, sides[0].buffer
    short, copies = [buffer], []
    try:
        if sides[0].reading.format is side_tiles.SCALES:
            if all(side.reading.shape[0] >= TMEM_LANES for side in sides):
                return True
            if not _is_one_tile(kernel, buffer):
                return False
        elif all(side.reading.rows.size == TMEM_LANES for side in sides):
            return True
        else:
            family = metadata.family_of(kernel, buffer)
            found = None if unfit.intersection(family) else metadata.repeats(kernel, family, mmas)
            if found is None:
                return False
            short, copies = [each for each in family if is_tmem(each.type)], found
    except Declined:
        return False
    for each in short:
        tmem.make_room_for_all_lanes(each, allocator)
    planned.heightened += short
    planned.metadata_copies += copies
    return True


def _is_one_tile(kernel: Kernel, buffer: Buffer) -> bool:
    """The rows beyond the author's scale junk, and may be anything."""
    require_sole_owner(kernel, buffer)
    return buffer.type.shape[0] <= TMEM_LANES and all(
        access.op.name in (buffers.COPY_SCALES, TCGEN05_MMA)
        and (access.view.extents[0].start, access.view.extents[0].dynamic) == (0, ())
        and access.view.extents[1].is_aligned(side_tiles.SCALES.columns)
        for access in buffer.accesses
    )
