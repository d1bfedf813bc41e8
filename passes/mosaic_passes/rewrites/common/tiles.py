"""Whether a buffer in SMEM can lie in the tiles of a swizzle: 8 rows, as wide as the swizzle."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.integers import Facts, facts_of
from mosaic_passes.analysis.tma import collective_dims, gmem_array, multicast_blocks, uses_tma
from mosaic_passes.hardware.memory_limits import TMA_MAX_BOX, TMA_MAX_RANK, TMEM_COPY_ROW_BYTES
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import COPY_DATA, SMEM_COPY, TMA_COPIES, Access, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.divisibility import is_multiple
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import format_shape, is_smem
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.ir.views import Extent, View
from mosaic_passes.rewrites.common import copies


def is_whole_tiles(buffer: Buffer, view: View, swizzle: int, *, may_grow: bool = False) -> bool:
    """With `may_grow`, a view that spans a dimension will do, since both are to be padded."""
    tile = _tile(buffer, swizzle)
    return set(view.dims[-2:]) == set(tile) and all(
        view.extents[dim].is_aligned(size)
        or (may_grow and view.extents[dim].size == buffer.type.shape[dim])
        for dim, size in tile.items()
    )


def starts_between(extent: Extent, tile: int) -> bool:
    return dataclasses.replace(extent, size=0).is_aligned(tile)


def moves_whole_tiles(buffer: Buffer, copy: Access, swizzle: int) -> bool:
    """Whether JAX tiles both sides of the copy rightly."""
    sizes = [extent.size for extent in copy.view.extents]
    if not (is_whole_tiles(buffer, copy.view, swizzle) and can_share(buffer, copy, sizes, swizzle)):
        return False
    return _moves_whole(buffer, copy, _tile(buffer, swizzle))


def _moves_whole(buffer: Buffer, copy: Access, tile: Mapping[int, int]) -> bool:
    """Whether the copy starts between such tiles of GMEM."""
    axes = copies.copy_axes(copy)
    for dim, size in tile.items():
        if (axis := axes.get(dim)) is None:
            return False
        index = copy.op.operands[axis.index_operand]
        if isinstance(index.type, ir.VectorType):
            continue
        if axis.gmem_size % size or not is_multiple(index, size):
            return False
        # JAX ignores the start along an array of one tile, so no piece may lie outside it.
        if axis.gmem_size == size and (
            axis.length > size or facts_of(index, buffer) != Facts.of_constant(0)
        ):
            return False
    return True


def divide_array(buffer: Buffer, copy: Access, transforms: Transforms) -> bool:
    """JAX needs that of the tiles, unless the array is shorter than one."""
    axes, first = copies.copy_axes(copy), buffer.type.rank - len(transforms.tiling)
    return not any(
        (axis := axes.get(dim))
        and not isinstance(copy.op.operands[axis.index_operand].type, ir.VectorType)
        and axis.gmem_size > size
        and axis.gmem_size % size
        for dim, size in enumerate(transforms.tiling, first)
    )


def can_share(buffer: Buffer, copy: Access, sizes: Sequence[int], swizzle: int) -> bool:
    """Whether JAX can deal out a tiled copy of these `sizes` to the blocks that multicast it."""
    blocks, tile = multicast_blocks(copy.op), _tile(buffer, swizzle)
    for count in (*(size // tile.get(dim, 1) for dim, size in enumerate(sizes)), SWIZZLE_ROWS):
        if count % blocks == 0:
            return True
        if blocks % count:
            break
        blocks //= count
    return False


def obstacle(buffer: Buffer, swizzle: int) -> str | None:
    """Why the buffer cannot take the swizzle as it is, if it cannot. It must be traced."""
    tiles = f"{format_shape(list(_tile(buffer, swizzle).values()))} tiles"
    for view in buffer.views.values():
        if not is_whole_tiles(buffer, view, swizzle):
            shape = format_shape(view.value.type.shape)
            return f"a {shape} view of {buffer} is not known to consist of whole {tiles}"
    for copy in filter(copies.is_copy, buffer.accesses):
        if not moves_whole_tiles(buffer, copy, swizzle):
            return f"a copy of {buffer} is not known to move whole {tiles} of GMEM"
    return misplacement(buffer, swizzle)


def for_odd_rows(buffer: Buffer) -> Transforms | None:
    """A swizzle that leaves the rows in order, and so takes any number of them. It must be traced.

    A stage may start inside its pattern, so only copies and masked transfers may reach the buffer.
    """
    swizzle, last = max(SWIZZLES), buffer.type.rank - 1
    width = 8 * swizzle // buffer.bits

    def suits(copy: Access) -> bool:
        axes, op = copies.copy_axes(copy), copy.op
        is_plain = uses_tma(op) and not collective_dims(op) and not any(map(is_vector, op.operands))
        return (
            is_plain
            and gmem_array(op).type.rank < TMA_MAX_RANK
            and all(axis.length <= TMA_MAX_BOX for axis in axes.values())
            and _moves_whole(buffer, copy, {last: width})
        )

    views = buffer.views.values()
    fits = all(v.dims[-1:] == (last,) and v.extents[last].is_aligned(width) for v in views)
    fits = fits and all(map(suits, filter(copies.is_copy, buffer.accesses)))
    return Transforms((width,), swizzle) if fits and not misplacement(buffer, swizzle) else None


@derived
def for_copy_to_tmem(buffer: Buffer) -> Transforms | None:
    """The widest tiles for the source of such a copy; None if it is none, or if no tiles fit.

    They suit its other copies too, if any tiles do. Otherwise threads have to make those.
    """
    if COPY_DATA not in buffer.accessed_by or not buffer.is_traced or not is_smem(buffer.type):
        return None
    views = [a.view for a in buffer.accesses if a.op.name not in (*TMA_COPIES, SMEM_COPY)]
    usable = [
        row_bytes
        for row_bytes in sorted((*SWIZZLES, TMEM_COPY_ROW_BYTES), reverse=True)
        if all(is_whole_tiles(buffer, v, row_bytes) for v in (*views, View.whole(buffer.roots[0])))
        and not misplacement(buffer, row_bytes)
    ]
    chosen = min(usable, key=lambda row_bytes: bool(obstacle(buffer, row_bytes)), default=None)
    if chosen == TMEM_COPY_ROW_BYTES:
        return unswizzled(buffer)
    return Transforms.for_mma(chosen, buffer.bits) if chosen else None


def unswizzled(buffer: Buffer) -> Transforms:
    """The smallest tiles from which a copy to TMEM reads."""
    return Transforms((SWIZZLE_ROWS, 8 * TMEM_COPY_ROW_BYTES // buffer.bits))


def misplacement(buffer: Buffer, swizzle: int) -> str | None:
    """TMA and the tensor cores swizzle by address, but loads and stores by offset."""
    if not buffer.slices or buffer.offset % (SWIZZLE_ROWS * swizzle) == 0:
        return None
    return (
        f"{buffer} starts at byte {buffer.offset}, and the {swizzle}-byte swizzle needs a "
        f"multiple of {SWIZZLE_ROWS * swizzle}"
    )


def _tile(buffer: Buffer, swizzle: int) -> dict[int, int]:
    """By dimension of the buffer."""
    return dict(enumerate(Transforms.for_mma(swizzle, buffer.bits).tiling, buffer.type.rank - 2))
