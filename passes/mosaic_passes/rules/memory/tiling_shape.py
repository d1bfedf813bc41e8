"""An SMEM buffer must consist of whole tiles, each as wide as its swizzle.

`TilingTransform` splits a buffer's last dimensions, and JAX pads none of them.
`SwizzleTransform(n)` permutes rows of exactly n bytes, so a tile's last dimension, or an untiled
buffer's, must span n bytes. A slice of a tiled buffer must start and end between tiles.
"""

from mosaic_passes.hardware.memory_limits import MMA_RULES
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.ops import format_shape, round_up
from mosaic_passes.rules.descriptions import SmemBuffer, TiledSlice
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule


def _check_tiling(described: SmemBuffer) -> Finding | None:
    shape, element, bits, tiling, swizzle, _ = described
    buffer, tiles = f"{format_shape(shape)} {element} buffer", f"{format_shape(tiling)} tiles"
    leading = len(shape) - len(tiling)
    if leading < 0 or min(tiling, default=1) < 1:
        return Finding(
            f"the {buffer} cannot be split into {tiles}",
            help="give at most one positive tile size for each of the buffer's dimensions",
        )
    padded = [*shape[:leading], *map(round_up, shape[leading:], tiling)]
    faults = [
        f"{size} is no multiple of {tile}"
        for size, tile in zip(shape[leading:], tiling, strict=True)
        if size % tile
    ]
    if not faults:
        return None
    help_ = f"make the buffer {format_shape(padded)}"
    if swizzle and padded[:-1] == list(shape[:-1]) and (fit := _widest_swizzle(shape[-1], bits)):
        narrower = format_shape((*tiling[:-1], 8 * fit // bits))
        help_ = f"use {narrower} tiles with the {fit}-byte swizzle, or {help_}"
    return Finding(f"{tiles} do not divide the {buffer}: {', and '.join(faults)}", help=help_)


def _check_swizzle(described: SmemBuffer) -> Finding | None:
    shape, element, bits, tiling, swizzle, is_pallas_ref = described
    if not (swizzle and is_pallas_ref):
        return None
    width, wanted = (tiling or shape or (1,))[-1], 8 * swizzle // bits
    if width == wanted:
        return None
    rows = f"the {format_shape(tiling)} tiles have" if tiling else "the untiled buffer has"
    columns = shape[-1] if shape else 1
    fit = swizzle if columns % wanted == 0 else _widest_swizzle(columns, bits)
    leading = tiling[:-1] if tiling else (SWIZZLE_ROWS,)[: len(shape) - 1]
    tile = format_shape((*leading, 8 * (fit or swizzle) // bits))
    help_ = f"use {tile} tiles with the {fit or swizzle}-byte swizzle"
    if not fit:
        help_ += f", and make the buffer's last dimension {round_up(columns, wanted)}"
    return Finding(
        f"the {swizzle}-byte swizzle needs rows of {wanted} {element} elements, but {rows} {width}",
        help=help_,
        limit=HARDWARE_LIMIT,
    )


def _check_slice(slice_: TiledSlice) -> Finding | None:
    for start, size, tile in slice_.cuts:
        if size % tile or (start or 0) % tile:
            origin = "" if start is None else f" from {start}"
            aligned = "" if start is None else f" from {start - start % tile}"
            return Finding(
                f"the slice of {size} elements{origin} cuts through tiles of {tile}",
                help=f"take {round_up(size, tile)} elements{aligned}, or use smaller tiles",
            )
    return None


def _widest_swizzle(columns: int, bits: int) -> int | None:
    return max((s for s in SWIZZLES if columns * bits % (8 * s) == 0), default=None)


RULE = Rule(
    "tiling-shape",
    conditions=(
        Condition(
            SmemBuffer, lambda buffer: _check_tiling(buffer) or _check_swizzle(buffer), ("smem",)
        ),
        Condition(TiledSlice, _check_slice, ("smem",)),
    ),
    help="make the buffer a whole number of tiles",
    note=JAX_LIMIT,
    doc=__doc__,
    follows=MMA_RULES,
    checked_natively=True,
)
