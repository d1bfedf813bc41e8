"""Foresees the tiles that layout inference gives a buffer in SMEM, which ignores its arrays."""

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred, tma
from mosaic_passes.analysis.registers import register_group
from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import LOAD_TMEM, TMA_COPIES, VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.divisibility import is_multiple
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import integers_attribute, operand_group, owner, uses
from mosaic_passes.ir.vectors import LOADS, STORES, is_vector, transferred


@derived
def widest_tiles(buffer: Buffer) -> Transforms | None:
    """Those that all its views and the starts of its copies allow; None if no swizzle does."""
    if buffer.type.rank < 2 or not buffer.is_traced:
        return None
    heights = (SWIZZLE_ROWS >> halvings for halvings in range(SWIZZLE_ROWS.bit_length()))
    rows = next(height for height in heights if _divides(buffer, -2, height))
    for swizzle in reversed(SWIZZLES):
        if _divides(buffer, -1, width := 8 * swizzle // buffer.bits):
            return Transforms((rows, width), swizzle)
    return None


@derived
def allows_tile(buffer: Buffer, tile: tuple[int, ...]) -> bool:
    """Whether all its views and the starts of its copies do."""
    return all(_divides(buffer, dim, size) for dim, size in enumerate(tile, -len(tile)))


def _divides(buffer: Buffer, dim: int, tile: int) -> bool:
    dim += buffer.type.rank
    accesses = [access for access in buffer.accesses if not tma.is_for_threads(access.op)]
    copies = (access for access in accesses if access.op.name in TMA_COPIES)
    starts = (
        start
        for copy in copies
        for along, start in zip(copy.view.dims, _starts(copy.op), strict=False)
        if along == dim and not is_vector(start)
    )
    views = (access.view for access in accesses)
    return (
        buffer.type.shape[dim] % tile == 0
        and all(view.extents[dim].is_aligned(tile) for view in views)
        and all(is_multiple(start, tile) for start in starts)
    )


def _starts(copy: ir.Operation) -> list[ir.Value]:
    """In GMEM, along the dimensions that the view in SMEM has too."""
    numbers = operand_group(copy, tma.INDEX_GROUPS[copy.name])
    pairs = zip(numbers, integers_attribute(copy, "slice_lengths"), strict=False)
    return [copy.operands[number] for number, length in pairs if length != tma.SQUEEZED]


@derived
def sure_transforms(buffer: Buffer, kernel: Kernel) -> Transforms | None:
    """For a buffer that no MMA takes and that states nothing. None if they cannot be foreseen."""
    is_tileable = buffer.type.rank > 1 and buffer.type.shape[-2] % SWIZZLE_ROWS == 0
    if not buffer.is_traced or not buffer.slices:
        return None
    if not is_tileable or not (widest := widest_tiles(buffer)):
        return Transforms()
    if any(map(_is_tiled, _transfers_of(buffer))):
        return widest
    return Transforms() if _meets_no_layout(buffer, kernel) else None


@derived
def foreseen_transforms(buffer: Buffer, kernel: Kernel) -> Transforms | None:
    """For a buffer that states none that fit. Layout inference always tiles an MMA's operand."""
    for access in buffer.accesses if buffer.is_traced else ():
        mma = Mma.of(access.op)
        if mma and (swizzle := swizzles.likely_swizzle(mma.product, access.operand)):
            return Transforms.for_mma(swizzle, buffer.bits)
    return sure_transforms(buffer, kernel) if _is_free(buffer) else None


def as_lowered(op: ir.Operation, kernel: Kernel) -> tma.TmaCopy | None:
    """`tma_copy`, with the transforms that its buffer will get. That may take layout inference."""
    if not (copy := tma.tma_copy(op, kernel)) or copy.transforms is not None:
        return copy
    buffer = tma.smem_buffer(op, kernel)
    if inferred.is_stand_in():
        return copy if buffer.pins else tma.transformed(kernel, copy, Transforms())
    transforms = foreseen_transforms(buffer, kernel)
    if transforms is None and _is_free(buffer):
        chosen = inferred.transforms_at(kernel, op)
        # A reshaped view has other tiles than its buffer.
        transforms = chosen if buffer.is_traced or chosen == Transforms() else None
    return tma.transformed(kernel, copy, transforms)


def _is_free(buffer: Buffer) -> bool:
    return not buffer.pins and buffer.accessed_by.isdisjoint(MMAS)


def _transfers_of(buffer: Buffer) -> list[ir.Operation]:
    return [a.op for a in buffer.accesses if a.op.name in (VECTOR_LOAD, VECTOR_STORE)]


def _meets_no_layout(first: Buffer, kernel: Kernel) -> bool:
    """Whether only elementwise ops lie between it and memory that nothing tiles."""
    reached = [first]
    for buffer in reached:
        if buffer.pins or not buffer.accessed_by <= {*TMA_COPIES, VECTOR_LOAD, VECTOR_STORE}:
            return False
        for group in (register_group(transferred(op)[0]) for op in _transfers_of(buffer)):
            if not group.is_free or group.pinned or group.requested:
                return False
            ends = (transferred(op)[1] for op in group.ends if op.name in (*LOADS, *STORES))
            others = {kernel.buffer(end) for end in ends if end.type.memory_space is not None}
            reached += others.difference(reached)
    return True


def _is_tiled(transfer: ir.Operation) -> bool:
    group = register_group(transferred(transfer)[0])
    # `plgpu.load` states a layout by casting what it has loaded.
    stated = group.pinned or (group.requested if len(group.values) == 1 else ())
    around = {owner(value).name for value in group.values}
    around |= {user.name for value in group.values for user, _ in uses(value)}
    return any(map(TiledLayout.from_attribute, stated)) or not {*MMAS, LOAD_TMEM}.isdisjoint(around)
