"""The TMA copies of a padded operand. They move the author's rows, and no others.

A swizzled copy is exactly one swizzle wide. Where the author's columns end inside one, the copy
reads on, and its barrier expects that many more bytes. Beyond the array's edge it gets zeros.
"""

import itertools
from collections.abc import Mapping

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu

from mosaic_passes.analysis.addresses import Offset
from mosaic_passes.analysis.integers import facts_of
from mosaic_passes.analysis.tma import (
    BARRIER_GROUP,
    SQUEEZED,
    collective_dims,
    gmem_array,
    multicast_blocks,
)
from mosaic_passes.core.capture_record import SWIZZLE
from mosaic_passes.hardware.memory_limits import (
    TMA_ALIGNMENT_BYTES,
    TMA_MAX_BOX,
    TMA_SMEM_ALIGNMENT,
)
from mosaic_passes.hardware.targets import SWIZZLE_FOLLOWS_TILING
from mosaic_passes.ir import dialect
from mosaic_passes.ir.buffers import ASYNC_LOAD, Access
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import format_shape, operand_group, size_in_bytes, strides_of, walk
from mosaic_passes.rewrites.common import copies, emit, tiles
from mosaic_passes.rewrites.common.announcements import shared_expectation
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit.buffers.smem import PaddedSmem
from mosaic_passes.rewrites.fit.copies.windows import Window, pass_into_warp_map

_FILL_WITH_ZEROS = 2


class OperandCopy:
    """Creating it only plans."""

    def __init__(self, kernel: Kernel, storage: PaddedSmem, access: Access) -> None:
        self._kernel = kernel
        self.storage, self.access, self._axes = storage, access, copies.copy_axes(access)
        buffer, extents = storage.buffer, access.view.extents
        if not storage.arrangement.suits_tma(buffer, access):
            raise Declined(f"it moves a part of {buffer} that starts or ends inside a tile")
        self._rows, self._columns = row_dim, column_dim = len(extents) - 2, len(extents) - 1
        self._is_tiled = storage.arrangement.copies_whole_tiles(buffer, access)
        # The panels that the copy reaches, counted from its first column.
        self._panels = [panel for panel in storage.panels if panel.start < extents[-1].size]
        self._window: Window | None = None
        self._pieces: list[ir.Operation] = []
        self._expectation: ir.Operation | None = None
        # The part of its count that is this copy's.
        self._announced = 0
        # Whether the padding columns get the array's next elements.
        self.reads_neighbours = False
        is_wider = storage.columns != buffer.type.shape[-1]
        is_contiguous = not (is_wider or storage.arrangement.in_panels or not self._is_tiled)
        self._piece = {}
        if not is_contiguous or storage.rows != buffer.type.shape[-2]:
            self._piece = dict.fromkeys(range(row_dim), 1)
        if not is_contiguous:
            self._piece[row_dim] = min(storage.band, TMA_MAX_BOX)
        if storage.arrangement.in_panels or not self._is_tiled:
            self._piece[column_dim] = self._panels[0].width
        self._piece = {
            d: n for d, n in self._piece.items() if d in self._axes and n < extents[d].size
        }
        if not self._is_tiled and set(self._axes) & {row_dim, column_dim} != {row_dim, column_dim}:
            raise Declined(f"a copy moves a single row or column of {buffer}")
        if self._piece or not self._is_tiled:
            copies.require_plain(access)
            self._require_shareable()
            is_staged = any(self._is_partitioned(dim) for dim in self._axes if dim < row_dim)
            if self._is_partitioned() and (is_staged or len(collective_dims(access.op)) > 1):
                raise Declined(f"a copy into {buffer} is partitioned by stages or several axes")
        if not self._is_tiled:
            self._require_aligned_array()
            self._require_aligned_start()
        if not self._is_tiled and extents[-1].size < self._panels[-1].end:
            self._plan_widening()

    def _require_aligned_array(self) -> None:
        array = gmem_array(self.access.op).type
        *strides, _ = (stride * self.storage.buffer.bits for stride in strides_of(array))
        is_last = self._axes[self._columns].gmem_dim == array.rank - 1
        if not is_last or any(stride % (8 * TMA_ALIGNMENT_BYTES) for stride in strides):
            raise Declined(
                f"the rows of the {format_shape(array.shape)} {array.element_type} array do not "
                f"start at multiples of {TMA_ALIGNMENT_BYTES} bytes, as TMA needs"
            )

    def _require_aligned_start(self) -> None:
        """JAX proves that of a tiled copy itself, and takes an untiled one on trust."""
        op, kernel = self.access.op, self._kernel
        start = op.operands[self._axes[self._columns].index_operand]
        offset = Offset(0, ((start, self.storage.buffer.bits),))
        if (excess := offset.misalignment(TMA_ALIGNMENT_BYTES, op, kernel)) == 0:
            return
        what = f"a copy of {self.storage.buffer}"
        step = 8 * TMA_ALIGNMENT_BYTES // self.storage.buffer.bits
        if excess:
            raise Declined(
                f"{what} starts {excess:g} bytes past a multiple of {TMA_ALIGNMENT_BYTES} in GMEM, "
                f"where TMA needs a column that is a multiple of {step}"
            )
        raise Declined(
            f"{what} is not known to start at a multiple of {step} columns, as TMA needs; if it "
            "does, say so with pl.multiple_of"
        )

    def _require_shareable(self) -> None:
        """In a multicast, each block of the cluster fetches its share of the rows for all."""
        copy, storage = self.access, self.storage
        blocks, swizzle = multicast_blocks(copy.op), self._panels[-1].swizzle
        sizes = [self._piece.get(dim, extent.size) for dim, extent in enumerate(copy.view.extents)]
        unit = blocks * max(1, TMA_SMEM_ALIGNMENT // swizzle)
        is_even = copy.view.extents[-2].size % unit == sizes[-2] % unit == 0
        is_tileable = not self._is_tiled or tiles.can_share(storage.buffer, copy, sizes, swizzle)
        if blocks > 1 and not (is_even and is_tileable):
            raise Declined(
                f"{blocks} blocks cannot share the rows of a multicast copy into {storage.buffer}"
            )

    def _is_partitioned(self, *dims: int) -> bool:
        """Whether each block of a pair gets its half of the slice, along one of `dims` if given."""
        extents = self.access.view.extents
        return any(self._axes[dim].length != extents[dim].size for dim in dims or self._axes)

    def _plan_widening(self) -> None:
        op, axis = self.access.op, self._axes[self._columns]
        earliest = facts_of(op.operands[axis.index_operand], self._kernel).least
        ends_early = earliest is None or earliest + axis.length < axis.gmem_size
        if op.name == ASYNC_LOAD:
            self._expectation, self._announced = _expectation_of(op, self._kernel)
            self.reads_neighbours = ends_early or self._is_partitioned(self._columns)
        elif ends_early and not self.leave_out_neighbours():
            raise Declined(f"a copy from {self.storage.buffer} to GMEM ends inside a tile")

    def leave_out_neighbours(self) -> bool:
        """Has a widened copy treat the author's last column as the array's, if it can."""
        if not self._is_partitioned(self._columns):
            self._window = Window.of(self._kernel, self.access, self._axes[self._columns])
        self.reads_neighbours &= self._window is None
        return self._window is not None

    def apply(self) -> None:
        op, extents = self.access.op, self.access.view.extents
        if self._expectation:
            columns = extents[-1].size
            expected = dialect.expected_bytes(self._expectation) or 0
            with ir.InsertionPoint(self._expectation), op.location:
                widened = expected + self._announced // columns * (self._panels[-1].end - columns)
                dialect.set_expected_bytes(self._expectation, widened)
            op.attributes["oob_fill_mode"] = ir.IntegerAttr.get(emit.integer(32), _FILL_WITH_ZEROS)
        starts = {
            dim: [panel.start for panel in self._panels]
            if dim == self._columns
            else range(0, extents[dim].size, size)
            for dim, size in self._piece.items()
        }
        self._pieces = copies.split(self.access, starts, self._emit)

    def finish(self) -> None:
        """Comes last, since it replaces the `warp_map` around the copy."""
        if self._window:
            for piece in self._pieces:
                pass_into_warp_map(piece, self._window.array_operand)

    def _emit(self, corner: Mapping[int, int]) -> ir.Operation:
        access, storage, op = self.access, self.storage, self.access.op
        view = access.view
        offsets = {dim: corner.get(dim, 0) for dim in range(len(view.extents))}
        sizes = {
            dim: min(self._piece.get(dim, extent.size), extent.size - offsets[dim])
            for dim, extent in enumerate(view.extents)
        }
        # An untiled copy takes a whole panel's columns.
        width = storage.panel_at(offsets[self._columns]).width
        taken = sizes | ({} if self._is_tiled else {self._columns: width})
        if self._is_tiled:
            part = storage.part(
                view.value, *([by[d] for d in view.dims] for by in (offsets, sizes))
            )
        else:
            part = storage.untiled(view, offsets, sizes[self._rows])
        lengths: dict[int, int] = {}
        shifts: dict[int, int | emit.Index] = dict(offsets)
        for dim, axis in self._axes.items():
            is_halved = self._is_partitioned(dim)
            is_dropped = dim < self._rows and not self._is_tiled
            lengths[dim] = SQUEEZED if is_dropped else taken[dim] * (1 + is_halved)
            if is_halved and (gap := view.extents[dim].size - taken[dim]):
                # JAX moves the second block on by the piece's size, and not by the whole copy's.
                [pair], index = collective_dims(op), op.operands[axis.index_operand]
                block = arith.index_cast(index.type, gpu.cluster_block_id(gpu.Dimension(pair)))
                shifts[dim] = emit.Index(block) * gap + offsets[dim]
        piece = copies.piece(access, part, lengths, shifts)
        if SWIZZLE_FOLLOWS_TILING and not self._is_tiled:
            swizzle = storage.panel_at(offsets[self._columns]).swizzle
            piece.attributes[SWIZZLE] = ir.IntegerAttr.get(emit.integer(32), swizzle)
        return self._window.redirect(piece, offsets[self._columns]) if self._window else piece


@derived
def _predecessors(kernel: Kernel, block: ir.Block) -> dict[ir.Operation, ir.Operation]:
    ops = [op.operation for op in block.operations]
    return {op: previous for previous, op in itertools.pairwise(ops)}


def _expectation_of(copy: ir.Operation, kernel: Kernel) -> tuple[ir.Operation, int]:
    """Pallas announces the bytes of a copy right before it, perhaps under a condition."""
    barrier = copy.operands[operand_group(copy, BARRIER_GROUP)[0]]
    size, previous = size_in_bytes(copy.operands[1].type), copy
    while previous in (earlier := _predecessors(kernel, copy.block)):
        previous = earlier[previous]
        found = [
            op
            for op in walk(previous)
            if op.name == dialect.EXPECT and barrier in list(op.operands)
        ]
        if previous.name == ASYNC_LOAD or len(found) > 1:
            break
        if found:
            # A pair's leader counts both blocks' bytes.
            if (count := dialect.expected_bytes(found[0]) or 0) in (size, 2 * size):
                return found[0], count
            break
    if shared := shared_expectation(copy):
        return shared, size
    raise Declined("a copy has to be widened, but its barrier's byte count is not stated beside it")
