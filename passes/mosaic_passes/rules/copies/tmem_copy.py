"""A copy from SMEM to TMEM needs the shapes that `tcgen05.cp` moves.

| Copy | TMEM | SMEM |
|---|---|---|
| Data | 128 rows of a multiple of 16 bytes, packed | the same shape |
| Scales | M x K, with M 128 or 256 and K a multiple of 4 | (M / 128, K / 4, 32, 16) |
| Sparse metadata | 128 x K, with K a multiple of 64 | (1, K / 64, 128, 64) |

The B scales of a collective MMA with 64 rows per block come from (1, K / 4, 64, 16) instead. On
sm_107a, the A scales may also come from a plain M x K buffer.
"""

from mosaic_passes.hardware import memory_limits as limits
from mosaic_passes.hardware.targets import TMEM_LANES, Feature
from mosaic_passes.ir.ops import format_shape, round_up
from mosaic_passes.rules.descriptions import TmemCopy
from mosaic_passes.rules.rule import JAX_LIMIT, Condition, Finding, Rule


def _check_data(copy: TmemCopy) -> Finding | None:
    tile = TMEM_LANES, max(8 * limits.TMEM_COPY_ROW_BYTES // copy.bits, 1)
    if finding := _check_tmem(copy, tile, TMEM_LANES):
        return finding
    full = limits.TMEM_CELL_BITS // copy.bits
    if (packing := copy.packing) in (None, full):
        return None
    return Finding(
        f"a copy of data to TMEM needs {full} elements in each cell, but the buffer has {packing}",
        help="allocate the TMEM buffer with packed=True",
    )


def _check_scales(copy: TmemCopy) -> Finding | None:
    if copy.element not in limits.SCALE_TYPES:
        legal = ", ".join(limits.SCALE_TYPES)
        return Finding(
            f"a copy of scales to TMEM takes {legal}, but these are {copy.element}",
            help=f"use {limits.SCALE_TYPES[0]} scales",
        )
    if finding := _check_tmem(copy, limits.SCALE_TILE, limits.MAX_SCALE_ROWS):
        return finding
    rows, columns = (size // tile for size, tile in zip(copy.tmem, limits.SCALE_TILE, strict=True))
    has_own_lanes = copy.target and copy.target.has(Feature.MORE_SCALES)
    if has_own_lanes and tuple(copy.smem) == tuple(copy.tmem):
        return None
    if tuple(copy.smem) == (1, columns, *limits.PAIRED_SCALE_SMEM_TILE):
        return None
    return _check_smem(copy, (rows, columns, *limits.SCALE_SMEM_TILE))


def _check_metadata(copy: TmemCopy) -> Finding | None:
    tile = limits.METADATA_TILE
    source = 1, copy.tmem[1] // tile[1], *tile
    return _check_tmem(copy, tile, TMEM_LANES) or _check_smem(copy, source)


def _check_tmem(copy: TmemCopy, tile: tuple[int, int], max_rows: int) -> Finding | None:
    legal = min(round_up(copy.tmem[0], tile[0]), max_rows), round_up(copy.tmem[1], tile[1])
    if legal == tuple(copy.tmem):
        return None
    rows = " or ".join(map(str, range(tile[0], max_rows + 1, tile[0])))
    return Finding(
        f"a copy of {copy.cargo} to TMEM needs {rows} rows and a multiple of {tile[1]} columns, "
        f"but the destination is {format_shape(copy.tmem)}",
        help=f"make the destination {format_shape(legal)}, and the source match it",
    )


def _check_smem(copy: TmemCopy, legal: tuple[int, ...]) -> Finding | None:
    if tuple(copy.smem) == legal:
        return None
    return Finding(
        f"a copy of {format_shape(copy.tmem)} {copy.cargo} to TMEM needs a {format_shape(legal)} "
        f"source, but it is {format_shape(copy.smem)}",
        help=f"give the SMEM buffer the shape {legal}, and arrange the {copy.cargo} in those tiles",
    )


_CHECKS = {"data": _check_data, "scales": _check_scales, "sparse metadata": _check_metadata}

RULE = Rule(
    "tmem-copy",
    conditions=(Condition(TmemCopy, lambda copy: _CHECKS[copy.cargo](copy), ("smem", "tmem")),),
    help="give both buffers the shapes that tcgen05.cp moves",
    note=JAX_LIMIT,
    fix="fit it to its MMA",
    doc=__doc__,
    follows=(*limits.MMA_RULES, "mma-scales", "mma-sparse-metadata", "copy-mismatch"),
    checked_natively=True,
)
