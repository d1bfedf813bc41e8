"""Stores exactly the bytes asked for: thread t sends elements t, t + 128, and so on."""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA, WGMMA
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.addressing import Addressing, starts_in_phase
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import i32
from mosaic_passes.rewrites.common.remote_stores import Transfer
from mosaic_passes.rewrites.common.rewrite import Declined, require_unentangled
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.planner import swizzle_for


class ExactTransfer:
    def __init__(self, transfer: Transfer, allocator: Allocator) -> None:
        self._transfer = transfer
        self._transforms = _destination_transforms(transfer)
        self._is_in_phase = starts_in_phase(transfer.kernel, transfer.destination, self._transforms)
        self._staging = Staging(allocator, transfer.type.shape, transfer.type.element_type)

    def apply(self) -> str:
        transfer = self._transfer
        if not transfer.buffer.pins:
            _relax_accesses(transfer.buffer)
        staged = self._staging.view()
        self._staging.write(transfer.value, staged)
        operands = [staged, transfer.destination, *transfer.peer_operands()]
        # Naming the destination's transforms here holds layout inference to them.
        with emit.custom_primitive(operands, [Transforms(), self._transforms]) as (arguments, _):
            self._emit_body(*arguments)
        transfer.adapt_waits(transfer.bits)
        return f"stored exactly the {transfer.size} bytes of the transfer, element by element"

    def _emit_body(
        self, staged: ir.Value, destination: ir.Value, barrier: ir.Value, peer: ir.Value
    ) -> None:
        transfer = self._transfer
        source = Addressing(staged, Transforms(), transfer.bits)
        target = Addressing(
            destination, self._transforms, transfer.bits, is_in_phase=self._is_in_phase
        )
        with (
            transfer.sending(transfer.bits, barrier, peer) as send,
            emit.loop(emit.thread_in_warpgroup(), transfer.count, WARPGROUP_THREADS) as flat,
        ):
            index = _unravel(flat, transfer.type.shape)
            element = llvm.load(emit.integer(transfer.bits), source.pointer(index))
            send(target.address(index), element)


@derived
def _relax_accesses(buffer: Buffer) -> None:
    """An optimized access would need inference to choose the buffer's swizzle. Once will do."""
    for access in buffer.accesses:
        emit.drop_optimized(access.op)


def _destination_transforms(transfer: Transfer) -> Transforms:
    buffer = transfer.buffer
    transforms = buffer.transforms
    if transforms is None and buffer.accessed_by & {TCGEN05_MMA, WGMMA}:
        transforms = Transforms.for_mma(swizzle_for(transfer.kernel, buffer), buffer.bits)
    if transforms is None and (transforms := tiles.for_copy_to_tmem(buffer)):
        require_unentangled(transfer.kernel, buffer)
    if transforms is None:
        return Transforms()
    if transforms.tiling and not buffer.is_traced:
        raise Declined(f"{buffer} is tiled, and is used through a reshaped or strided view")
    if len(transforms.tiling) > transfer.type.rank:
        raise Declined(f"the destination is less than one tile of {buffer}")
    return transforms


def _unravel(flat: ir.Value, shape: list[int]) -> list[ir.Value]:
    return [
        arith.remui(arith.divui(flat, i32(math.prod(shape[dim + 1 :]))), i32(size))
        for dim, size in enumerate(shape)
    ]
