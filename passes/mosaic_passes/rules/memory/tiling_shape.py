"""An SMEM buffer must consist of whole tiles, each as wide as its swizzle.

`TilingTransform` splits a buffer's last dimensions, and JAX pads none of them.
`SwizzleTransform(n)` permutes rows of exactly n bytes, so a tile's last dimension, or an untiled
buffer's, must span n bytes. A slice of a tiled buffer must start and end between tiles.
"""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.tma import known_transforms
from mosaic_passes.hardware.memory_limits import MMA_RULES
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, format_shape, is_smem, is_transposed, round_up
from mosaic_passes.ir.views import SUBVIEW, WITH_TRANSFORMS
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule


def check_tiling(
    shape: Sequence[int], element: str, bits: int, tiling: Sequence[int], swizzle: int | None
) -> Finding | None:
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


def check_swizzle(
    shape: Sequence[int], element: str, bits: int, tiling: Sequence[int], swizzle: int
) -> Finding | None:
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


def check_slice(start: int | None, size: int, tile: int) -> Finding | None:
    """`start` is None if it is not a constant."""
    if size % tile == 0 and (start or 0) % tile == 0:
        return None
    origin = "" if start is None else f" from {start}"
    aligned = "" if start is None else f" from {start - start % tile}"
    return Finding(
        f"the slice of {size} elements{origin} cuts through tiles of {tile}",
        help=f"take {round_up(size, tile)} elements{aligned}, or use smaller tiles",
    )


def _widest_swizzle(columns: int, bits: int) -> int | None:
    return max((s for s in SWIZZLES if columns * bits % (8 * s) == 0), default=None)


def _check_subview(op: ir.Operation, kernel: Kernel) -> Finding | None:
    source = op.operands[0].type
    if not is_smem(source) or is_transposed(source):
        return None
    buffer = kernel.buffer(op.operands[0])
    transforms = known_transforms(buffer, source)
    # Which windows `async_store_smem` can reach is for its own rule and rewrite to say.
    if not transforms or ASYNC_STORE_SMEM in buffer.accessed_by:
        return None
    starts, sizes = (list(op.attributes[f"static_{name}"])[::-1] for name in ("offsets", "sizes"))
    dynamic = ir.ShapedType.is_dynamic_size
    findings = (
        check_slice(None if dynamic(start) else start, size, tile)
        for start, size, tile in zip(starts, sizes, reversed(transforms.tiling), strict=False)
        if not dynamic(size)
    )
    return next(filter(None, findings), None)


def _check_transforms(op: ir.Operation) -> Finding | None:
    view, attribute = op.operands[0].type, op.attributes["transforms"]
    tilings = [tuple(t.tiling) for t in attribute if isinstance(t, mosaic_gpu.TileTransformAttr)]
    if len(tilings) != 1 or not view.has_static_shape:
        return None
    # The swizzle runs along another dimension of a transposed view.
    swizzle = None if is_transposed(view) else Transforms.from_attribute(attribute, view).swizzle
    element, bits = str(view.element_type), element_bits(view)
    return check_tiling(view.shape, element, bits, tilings[0], swizzle)


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    finding = _check_subview(op, kernel) if op.name == SUBVIEW else _check_transforms(op)
    return finding and dataclasses.replace(finding, buffers=(kernel.buffer(op.operands[0]),))


RULE = Rule(
    "tiling-shape",
    candidates=lambda kernel: kernel.ops(WITH_TRANSFORMS, SUBVIEW),
    check=_check,
    help="make the buffer a whole number of tiles",
    note=JAX_LIMIT,
    doc=__doc__,
    follows=MMA_RULES,
    checked_natively=True,
)
