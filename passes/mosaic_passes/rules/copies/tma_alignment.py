"""A TMA copy needs GMEM strides, and rows, that are multiples of 16 bytes.

The strides are those of the whole GMEM array, so a copy of an aligned window of it fails too.
JAX also needs each tiled dimension of the array to be whole tiles, unless it is shorter than one,
and the copy to start between tiles. Under Lane semantics it rounds a dynamic start down to a tile
without complaint, and a load must be a multiple of 128 bytes.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.addresses import Offset
from mosaic_passes.analysis.tma import INDEX_GROUPS, TmaCopy, smem_buffer, tma_copy, window_starts
from mosaic_passes.hardware.memory_limits import MMA_RULES, TMA_ALIGNMENT_BYTES
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import ASYNC_LOAD, ASYNC_STORE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import format_shape, operand_group, round_up
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule

_ALIGNMENT_BITS = 8 * TMA_ALIGNMENT_BYTES


def check_alignment(copy: TmaCopy) -> Finding | None:
    return _check_tiles(copy) or _check_rows(copy) or _check_strides(copy)


def check_load_size(size: int) -> Finding | None:
    if size % WARPGROUP_THREADS == 0:
        return None
    return Finding(
        f"a TMA load needs a multiple of {WARPGROUP_THREADS} bytes, but this one has {size}",
        help=f"copy {round_up(size, WARPGROUP_THREADS)} bytes, or use Warpgroup semantics",
        limit=f"{JAX_LIMIT} under Lane semantics",
    )


def _check_tiles(copy: TmaCopy) -> Finding | None:
    padded = list(copy.gmem_shape)
    for axis, tile in copy.tiles.items():
        if padded[axis] > tile:
            padded[axis] = round_up(padded[axis], tile)
    if tuple(padded) == copy.gmem_shape:
        return None
    tiling = format_shape(list(copy.tiles.values()))
    return Finding(
        f"a TMA copy needs the SMEM buffer's {tiling} tiles to divide {copy.array}",
        help=f"pad the array to {format_shape(padded)}",
        limit=JAX_LIMIT,
    )


def _check_starts(copy: TmaCopy, starts: Sequence[int | None]) -> Finding | None:
    for axis, start in enumerate(starts):
        tile = copy.tiles.get(axis, 1)
        if start and start % tile:
            return Finding(
                f"a TMA copy must start between the SMEM buffer's tiles of {tile}, but this one "
                f"starts at {start} along dimension {axis} of {copy.array}",
                help=f"start at {start - start % tile} or {round_up(start, tile)}",
                limit=JAX_LIMIT,
            )
    return None


def _check_dynamic_starts(copy: TmaCopy, op: ir.Operation, kernel: Kernel) -> Finding | None:
    for axis, number in enumerate(operand_group(op, INDEX_GROUPS[op.name])):
        # With one byte for each element.
        start, tile = Offset(0, ((op.operands[number], 8),)), copy.tiles.get(axis, 1)
        if excess := tile > 1 and start.misalignment(tile, op, kernel):
            return Finding(
                f"a TMA copy must start between the SMEM buffer's tiles of {tile}, but this one "
                f"starts {excess:g} into a tile along dimension {axis} of {copy.array}",
                help=f"start at a multiple of {tile}",
                limit=JAX_LIMIT,
            )
    return None


def _check_rows(copy: TmaCopy) -> Finding | None:
    if not (dims := copy.dims):
        return None
    last, step = dims[-1], _elements_per_granule(copy)
    if math.prod(copy.gmem_shape[last.axis + 1 :]) > 1:
        return Finding(
            f"a TMA copy needs rows of at least {TMA_ALIGNMENT_BYTES} adjacent bytes, but this one "
            f"takes single elements from the last dimension of {copy.array}",
            help=f"slice that dimension {step} elements at a time, or transpose the array",
        )
    length = copy.tiles.get(last.axis, max(copy.lengths[last.axis], 1))
    if length % step == 0:
        return None
    legal = round_up(length, step)
    help_ = f"{'use tiles' if copy.tiles else 'copy rows'} of {legal} elements"
    if copy.gmem_shape[-1] % step:
        help_ += f", and pad the array to {_padded(copy)}"
    return Finding(
        f"a TMA copy needs rows of a multiple of {TMA_ALIGNMENT_BYTES} bytes, but {length} "
        f"{copy.element} elements take {length * copy.bits / 8:.10g}",
        help=help_,
    )


def _check_strides(copy: TmaCopy) -> Finding | None:
    strides = [dim.stride_bits for dim in copy.dims[:-1] if dim.stride_bits % _ALIGNMENT_BITS]
    if not strides:
        return None
    return Finding(
        f"a TMA copy needs GMEM strides that are multiples of {TMA_ALIGNMENT_BYTES} bytes, but "
        f"{copy.array} has one of {min(strides) / 8:.10g}",
        help=f"pad the array to {_padded(copy)}",
    )


def _elements_per_granule(copy: TmaCopy) -> int:
    return _ALIGNMENT_BITS // math.gcd(_ALIGNMENT_BITS, copy.bits)


def _padded(copy: TmaCopy) -> str:
    *leading, columns = copy.gmem_shape
    return format_shape((*leading, round_up(columns, _elements_per_granule(copy))))


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    # No tiling that inference could choose mends what is misaligned without one.
    if not (copy := tma_copy(op, kernel)):
        return None
    finding = (
        check_alignment(copy)
        or _check_starts(copy, window_starts(op))
        or _check_dynamic_starts(copy, op, kernel)
    )
    return finding and dataclasses.replace(finding, buffers=(smem_buffer(op, kernel),))


RULE = Rule(
    "tma-alignment",
    candidates=lambda kernel: kernel.ops(ASYNC_LOAD, ASYNC_STORE),
    check=_check,
    help=f"make the array's rows, and the copy's, multiples of {TMA_ALIGNMENT_BYTES} bytes",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    follows=(*MMA_RULES, "tiling-shape"),
)
