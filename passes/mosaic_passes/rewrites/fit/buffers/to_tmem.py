"""An `async_copy_smem_to_tmem` into a buffer that is padded. Threads pad the source in a relay."""

import math
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.hardware.memory_limits import TMEM_CELL_BITS, TMEM_COPY_ROW_BYTES
from mosaic_passes.hardware.swizzles import likely_swizzle
from mosaic_passes.hardware.targets import SWIZZLES, TMEM_LANES
from mosaic_passes.ir.buffers import Access, Buffer, root_of
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import element_bits, is_transposed
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit.buffers.tmem_relays import Relays, filling


def _transforms_of(source: Buffer) -> Transforms:
    """Those that it has, or else those that its MMA would give it, if it has one."""
    mmas = ((Mma(a.op), a.operand) for a in source.accesses if Mma.of(a.op))
    swizzle = next((likely_swizzle(mma.product, number) for mma, number in mmas), None)
    return source.transforms or (
        Transforms.for_mma(swizzle, source.bits) if swizzle else Transforms()
    )


class CopyToTmem:
    def __init__(self, kernel: Kernel, relays: Relays, copy: Access, shape: Sequence[int]) -> None:
        """`shape` is the padded one."""
        self.op, self._destination, self._shape = copy.op, copy.view.value, list(shape)
        self._relays = relays
        self._source = source = copy.op.operands[0]
        self._bits, self.relay = element_bits(source.type), None
        if source.type.shape == [TMEM_LANES, shape[1]] == self._shape:
            return
        row_bits, padded_bits = (each[1] * self._bits for each in (source.type.shape, shape))
        swizzle = max((s for s in SWIZZLES if padded_bits % (8 * s) == 0), default=None)
        is_tileable = padded_bits % (8 * TMEM_COPY_ROW_BYTES) == 0
        is_as_stated = source.type.shape == copy.view.value.type.shape
        if not (is_tileable and is_as_stated) or row_bits % 8 or is_transposed(source.type):
            buffer = kernel.buffer(self._destination)
            raise Declined(f"the source of a copy into {buffer} cannot be padded with it")
        self._stated = _transforms_of(kernel.buffer(source))
        tile = self._stated.tiling[-1:]
        self._unit = math.gcd(TMEM_CELL_BITS, row_bits, *(width * self._bits for width in tile))
        transforms = (
            Transforms.for_mma(swizzle, self._bits)
            if swizzle
            else tiles.unswizzled(kernel.buffer(source))
        )
        self.relay = relays.reserve(copy.op, shape, transforms, tuple(source.type.shape))

    def apply(self, part: Callable[[ir.Value, Sequence[int], Sequence[int]], ir.Value]) -> None:
        """`part` emits one of the padded destination."""
        with ir.InsertionPoint(self.op), self.op.location:
            source = self.op.operands[0]
            if self.relay:
                source = self._relays.slot(self.relay, self._source)
                self._fill(source, self.relay.transforms)
            sizes = TMEM_LANES, self._shape[1]
            for row in range(0, self._shape[0], TMEM_LANES):
                band = emit.subview(source, (row, 0), sizes)
                emit.clone(self.op, {0: band, 1: part(self._destination, (row, 0), sizes)})
        self.op.erase()

    def _fill(self, slot: ir.Value, transforms: Transforms) -> None:
        """The new columns get zeros, and the new rows stay junk."""
        (rows, columns), per_unit = self.op.operands[0].type.shape, self._unit // self._bits
        units = self._shape[1] // per_unit
        # The plan may have pinned the source since, if it is an operand too.
        stated = Buffer([root_of(self.op.operands[0])]).transforms or self._stated
        with filling(self.op, slot, [stated, transforms], rows * units) as (step, memories):
            row, column = (step // units).value, step % units * per_unit
            nearest = arith.minui(column.value, emit.i32(columns - per_unit))
            for memory in memories:
                word = memory.load(memory.source([row, nearest]), self._unit)
                word = arith.select(column.is_below(columns), word, emit.i32(0))
                memory.store(memory.slot([row, column.value]), self._unit, word)
