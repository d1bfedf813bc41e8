"""The source of a copy to TMEM has to lie in tiles of 8 rows, whatever its other copies move."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.tiling import allows_tile
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import MMAS
from mosaic_passes.rewrites.common import copies, tiles
from mosaic_passes.rules.copies import tma_alignment
from mosaic_passes.rules.rule import Finding


def tiles_to_give(buffer: Buffer) -> Transforms | None:
    """None unless it is such a source, and neither the author nor an MMA decides its tiles."""
    is_open = not buffer.pins and buffer.accessed_by.isdisjoint(MMAS)
    return tiles.for_copy_to_tmem(buffer) if is_open else None


def leave_odd_copies_to_threads(buffer: Buffer, transforms: Transforms) -> None:
    row_bytes = transforms.tiling[-1] * buffer.bits // 8
    for copy in filter(copies.is_copy, buffer.accesses):
        if not tiles.moves_whole_tiles(buffer, copy, row_bytes):
            copy.op.attributes[tma.BY_THREADS] = ir.StringAttr.get(_cuts_tiles(buffer))


def _cuts_tiles(buffer: Buffer) -> str:
    return f"it is not known to move whole tiles, which the copy of {buffer} to TMEM needs"


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    """Layout inference is sure to fail if not even the smallest tile suits the copies."""
    if not tma.uses_tma(op) or not tiles_to_give(buffer := tma.smem_buffer(op, kernel)):
        return None
    is_tileable = allows_tile(buffer, tiles.unswizzled(buffer).tiling)
    return None if is_tileable else Finding(_cuts_tiles(buffer))


FORESEEN = dataclasses.replace(tma_alignment.RULE, check=_check, follows=())
