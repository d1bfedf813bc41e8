"""The scales and the sparse metadata of a padded MMA, which come in tiles of 128 rows."""

from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.buffers import COPY_SCALES, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import is_tmem, round_up
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rewrites.pad_m.group import MetadataFamily
from mosaic_passes.rewrites.pad_m.metadata import MetadataPadding
from mosaic_passes.rewrites.pad_m.tmem import make_full_height


class SideOperands:
    """Creating it only plans."""

    def __init__(self, kernel: Kernel, allocator: Allocator, mmas: list[Mma]) -> None:
        families: list[MetadataFamily] = []
        self._scales: list[Buffer] = []
        for mma in mmas:
            if mma.metadata is not None and mma.product.m < TMEM_LANES:
                buffer = kernel.buffer(mma.metadata)
                if not any(buffer in family.buffers for family in families):
                    families.append(MetadataFamily.around(kernel, buffer))
            for scales in mma.scales:
                buffer = kernel.buffer(scales)
                if scales.type.shape[0] < TMEM_LANES and buffer not in self._scales:
                    _require_one_tile(kernel, buffer)
                    self._scales.append(buffer)
        for buffer in [*self._scales, *(b for family in families for b in family.buffers)]:
            if is_tmem(buffer.type) and buffer.type.shape[0] < TMEM_LANES:
                require_allocated_here(buffer)
                allocator.grow_tmem(buffer, _columns_at_full_height(buffer))
        self._metadata = [MetadataPadding(kernel, family, may_grow=True) for family in families]
        for family in families:
            _require_all_padded(family, mmas)

    def apply(self) -> None:
        for buffer in self._scales:
            make_full_height(buffer)
        for metadata in self._metadata:
            metadata.apply()


def _columns_at_full_height(buffer: Buffer) -> int:
    layout, columns = buffer.tmem_layout, buffer.type.shape[1]
    if layout is None:
        raise Declined(f"{buffer} has no layout")
    return round_up(columns * layout.replication, layout.vector_length) // layout.vector_length


def _require_one_tile(kernel: Kernel, buffer: Buffer) -> None:
    """The rows beyond the author's scale junk, and may be anything."""
    require_sole_owner(kernel, buffer)
    if buffer.type.shape[0] > TMEM_LANES or not all(
        access.op.name in (COPY_SCALES, TCGEN05_MMA)
        and (access.view.extents[0].start, access.view.extents[0].dynamic) == (0, ())
        for access in buffer.accesses
    ):
        raise Declined(f"the scales in {buffer} are not the first rows of a tile copied from SMEM")


def _require_all_padded(family: MetadataFamily, mmas: list[Mma]) -> None:
    for access in (access for buffer in family.buffers for access in buffer.accesses):
        mma = Mma.of(access.op)
        if mma and mma.product.m < TMEM_LANES and mma not in mmas:
            raise Declined("an MMA on other operands shares the sparse metadata")
