"""A copy from SMEM to TMEM needs the shapes that `tcgen05.cp` moves.

| Copy | TMEM | SMEM |
|---|---|---|
| Data | 128 rows of a multiple of 16 bytes, packed | the same shape |
| Scales | M x K, with M 128 or 256 and K a multiple of 4 | (M / 128, K / 4, 32, 16) |
| Sparse metadata | 128 x K, with K a multiple of 64 | (1, K / 64, 128, 64) |

The B scales of a collective MMA with 64 rows per block come from (1, K / 4, 64, 16) instead.
"""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware import memory_limits
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.buffers import COPY_DATA, COPY_METADATA, COPY_SCALES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import element_bits, format_shape, is_smem, is_tmem, round_up
from mosaic_passes.rules.rule import JAX_LIMIT, Finding, Rule


def check_data(tmem: Sequence[int], bits: int, packing: int | None) -> Finding | None:
    """`packing` is None while layout inference has yet to choose it."""
    tile = (TMEM_LANES, max(8 * memory_limits.TMEM_COPY_ROW_BYTES // bits, 1))
    if finding := _check_tmem("data", tmem, tile, TMEM_LANES):
        return finding
    full = memory_limits.TMEM_CELL_BITS // bits
    if packing in (None, full):
        return None
    return Finding(
        f"a copy of data to TMEM needs {full} elements in each cell, but the buffer has {packing}",
        help="allocate the TMEM buffer with packed=True",
    )


def check_scales(smem: Sequence[int], tmem: Sequence[int]) -> Finding | None:
    if finding := _check_tmem(
        "scales", tmem, memory_limits.SCALE_TILE, memory_limits.MAX_SCALE_ROWS
    ):
        return finding
    rows, columns = (
        size // tile for size, tile in zip(tmem, memory_limits.SCALE_TILE, strict=True)
    )
    if tuple(smem) == (1, columns, *memory_limits.PAIRED_SCALE_SMEM_TILE):
        return None
    return _check_smem("scales", smem, tmem, (rows, columns, *memory_limits.SCALE_SMEM_TILE))


def _wrong_scale_type(element: str) -> Finding:
    legal = ", ".join(memory_limits.SCALE_TYPES)
    return Finding(
        f"a copy of scales to TMEM takes {legal}, but these are {element}",
        help=f"use {memory_limits.SCALE_TYPES[0]} scales",
    )


def check_metadata(smem: Sequence[int], tmem: Sequence[int]) -> Finding | None:
    tile = memory_limits.METADATA_TILE
    return _check_tmem("sparse metadata", tmem, tile, TMEM_LANES) or _check_smem(
        "sparse metadata", smem, tmem, (1, tmem[1] // tile[1], *tile)
    )


def _check_tmem(
    what: str, tmem: Sequence[int], tile: tuple[int, int], max_rows: int
) -> Finding | None:
    legal = min(round_up(tmem[0], tile[0]), max_rows), round_up(tmem[1], tile[1])
    if legal == tuple(tmem):
        return None
    rows = " or ".join(map(str, range(tile[0], max_rows + 1, tile[0])))
    return Finding(
        f"a copy of {what} to TMEM needs {rows} rows and a multiple of {tile[1]} columns, but the "
        f"destination is {format_shape(tmem)}",
        help=f"make the destination {format_shape(legal)}, and the source match it",
    )


def _check_smem(
    what: str, smem: Sequence[int], tmem: Sequence[int], legal: tuple[int, ...]
) -> Finding | None:
    if tuple(smem) == legal:
        return None
    return Finding(
        f"a copy of {format_shape(tmem)} {what} to TMEM needs a {format_shape(legal)} source, but "
        f"it is {format_shape(smem)}",
        help=f"give the SMEM buffer the shape {legal}, and arrange the {what} in those tiles",
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    source, destination = op.operands[:2]
    smem, tmem = source.type, destination.type
    if not (is_smem(smem) and is_tmem(tmem) and tmem.rank == 2):
        return None  # The dialect's verifier reports this.
    buffers = kernel.buffer(source), kernel.buffer(destination)
    if op.name == COPY_DATA:
        layout = buffers[1].tmem_layout
        packing = layout.vector_length if layout else None
        finding = check_data(tmem.shape, element_bits(tmem), packing)
    elif op.name == COPY_SCALES and str(tmem.element_type) not in memory_limits.SCALE_TYPES:
        finding = _wrong_scale_type(str(tmem.element_type))
    else:
        check = check_scales if op.name == COPY_SCALES else check_metadata
        finding = check(smem.shape, tmem.shape)
    return finding and dataclasses.replace(finding, buffers=buffers)


RULE = Rule(
    "tmem-copy",
    candidates=lambda kernel: kernel.ops(COPY_DATA, COPY_SCALES, COPY_METADATA),
    check=_check,
    help="give both buffers the shapes that tcgen05.cp moves",
    note=JAX_LIMIT,
    doc=__doc__,
    follows=(*memory_limits.MMA_RULES, "mma-scales", "mma-sparse-metadata"),
    checked_natively=True,
)
