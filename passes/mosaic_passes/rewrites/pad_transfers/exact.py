"""Stores exactly the bytes asked for: thread t sends elements t, t + 128, and so on.

The peer's barrier gets the arrivals that JAX's op gives it, and expects just these bytes.
st.async has no form below 32 bits. Narrower elements are stored plainly, and the arrival
that follows them releases them to the peer, whose waits then need the cluster's scope.
"""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, gpu, llvm

from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA, WGMMA
from mosaic_passes.ir.ops import integer_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing, smem_pointer, starts_in_phase
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import i32
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.planner import swizzle_for
from mosaic_passes.rewrites.pad_transfers.transfer import Transfer
from mosaic_passes.rewrites.pad_transfers.waits import widen_waits

_COMPLETE_TX = "shared::cluster.mbarrier::complete_tx::bytes"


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
        barrier = builtin.unrealized_conversion_cast([smem_pointer()], [transfer.barrier])
        operands = [staged, transfer.destination, barrier, transfer.peer]
        # Naming the destination's transforms here holds layout inference to them.
        with emit.custom_primitive(operands, [Transforms(), self._transforms]) as (arguments, _):
            self._emit_body(*arguments)
        if transfer.bits < 32:
            widen_waits(transfer.kernel, transfer.barrier)
        return f"stored exactly the {transfer.size} bytes of the transfer, element by element"

    def _emit_body(
        self, staged: ir.Value, destination: ir.Value, barrier: ir.Value, peer: ir.Value
    ) -> None:
        transfer = self._transfer
        rank = _peer_rank(transfer, peer)
        peer_barrier = _in_peer(_address(barrier), rank)
        source = Addressing(staged, Transforms(), transfer.bits)
        target = Addressing(
            destination, self._transforms, transfer.bits, is_in_phase=self._is_in_phase
        )
        is_async = transfer.bits >= 32
        if is_async:
            _arrive(transfer, peer_barrier, transfer.size)
        with emit.loop(emit.thread_in_warpgroup(), transfer.count, WARPGROUP_THREADS) as flat:
            index = _unravel(flat, transfer.type.shape)
            element = llvm.load(emit.integer(transfer.bits), source.pointer(index))
            _send(transfer, _in_peer(target.address(index), rank), element, peer_barrier)
        if not is_async:
            _arrive(transfer, peer_barrier, 0)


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
    if transforms is None:
        return Transforms()
    if transforms.tiling and not buffer.is_traced:
        raise Declined(f"{buffer} is tiled, and is used through a reshaped or strided view")
    if len(transforms.tiling) > transfer.type.rank:
        raise Declined(f"the destination is less than one tile of {buffer}")
    return transforms


def _address(pointer: ir.Value) -> ir.Value:
    return llvm.ptrtoint(emit.integer(32), pointer)


def _in_peer(address: ir.Value, rank: ir.Value) -> ir.Value:
    instruction = "mapa.shared::cluster.u32 $0, $1, $2;"
    return llvm.inline_asm(emit.integer(32), [address, rank], instruction, "=r,r,r")


def _peer_rank(transfer: Transfer, peer: ir.Value) -> ir.Value:
    """The rank of the block that is at `peer` along the op's axis, and beside this one."""
    rank = i32(0)
    for dim in gpu.Dimension:
        is_axis = dim.value == integer_attribute(transfer.op, "cluster_dim")
        index = peer if is_axis else emit.to_i32(gpu.cluster_block_id(dim))
        rank = arith.addi(rank, arith.muli(index, i32(math.prod(transfer.cluster[: dim.value]))))
    return rank


def _unravel(flat: ir.Value, shape: list[int]) -> list[ir.Value]:
    return [
        arith.remui(arith.divui(flat, i32(math.prod(shape[dim + 1 :]))), i32(size))
        for dim, size in enumerate(shape)
    ]


def _send(transfer: Transfer, address: ir.Value, element: ir.Value, barrier: ir.Value) -> None:
    if transfer.bits < 32:
        # PTX has no 8-bit registers.
        element = arith.extui(emit.integer(16), element) if transfer.bits == 8 else element
        emit.ptx(f"st.shared::cluster.b{transfer.bits} [$0], $1;", address, element)
        return
    instruction = f"st.async.{_COMPLETE_TX}.b{transfer.bits}"
    if transfer.atomic:
        kind = "b" if transfer.atomic in ("and", "or", "xor") else "us"[transfer.compares_signed]
        instruction = f"red.async.relaxed.cluster.{_COMPLETE_TX}.{transfer.atomic}.{kind}32"
    emit.ptx(f"{instruction} [$0], $1, [$2];", address, element, barrier)


def _arrive(transfer: Transfer, barrier: ir.Value, expected_bytes: int) -> None:
    """Every thread arrives, or one for all if the barrier orders the tensor core."""
    is_first = arith.cmpi(arith.CmpIPredicate.eq, emit.thread_in_warpgroup(), i32(0))
    predicate = None
    if transfer.orders_tensor_core:
        emit.ptx("tcgen05.fence::before_thread_sync;")
        emit.warpgroup_barrier()
        predicate = is_first
    scope = "release.cluster.shared::cluster.b64 _, [$0]"
    if expected_bytes:
        share = arith.select(is_first, i32(expected_bytes), i32(0))
        emit.ptx(f"mbarrier.arrive.expect_tx.{scope}, $1;", barrier, share, predicate=predicate)
    else:
        emit.ptx(f"mbarrier.arrive.{scope};", barrier, predicate=predicate)
