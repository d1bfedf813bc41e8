"""Moves an LHS from the registers or TMEM to SMEM, the only place for the RHS that it becomes."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.product import LHS
from mosaic_passes.ir.buffers import STORE_TMEM, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import is_tmem, position, size_in_bytes
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rewrites.swap.tensor_memory import stages_of

# The ops that an LHS in TMEM may have, each with its operand.
_OF_LHS = {(STORE_TMEM, 1), (TCGEN05_MMA, LHS)}


def move_to_smem(mmas: list[Mma], kernel: Kernel) -> None:
    statements: dict[object, list[Mma]] = {}
    for mma in (mma for mma in mmas if is_vector(mma.operand(LHS))):
        statements.setdefault((position(mma.op), mma.operand(LHS).type), []).append(mma)
    for mma in mmas:
        if is_tmem(mma.operand(LHS).type):
            _from_tmem(kernel.buffer(mma.operand(LHS)), kernel)
    for repeats in statements.values():
        _from_registers(repeats, kernel)


def _from_registers(repeats: list[Mma], kernel: Kernel) -> None:
    """Each warpgroup has one tile, for all that an unrolled loop makes of one statement."""
    if not (warpgroups := kernel.warpgroups):
        raise Declined("the launch's block is not a known number of warpgroups")
    like = repeats[0].operand(LHS).type
    type_ = emit.smem_type([warpgroups, *like.shape], like.element_type)
    offset, alias_id = _allocate(type_, kernel)
    for mma in repeats:
        with ir.InsertionPoint(mma.op), mma.op.location:
            tiles = mosaic_gpu.slice_smem(type_, offset, alias_id=alias_id)
            mine = arith.index_cast(ir.IndexType.get(), emit.warpgroup_index())
            start = mine if warpgroups > 1 else 0
            tile = emit.subview(tiles, [start, 0, 0], [1, *like.shape], drop=[0])
            # The MMA before may still be reading the tile.
            emit.ptx("wgmma.commit_group.sync.aligned;", convergent=True)
            emit.ptx("wgmma.wait_group.sync.aligned 0;", convergent=True)
            _store_for_mma(mma.operand(LHS), tile, kernel)
            # JAX fences only a wgmma whose LHS is in registers, and the author may count on that.
            emit.ptx("wgmma.fence.sync.aligned;", convergent=True)
        mma.op.operands[LHS] = tile
    kernel.refresh()


def _from_tmem(buffer: Buffer, kernel: Kernel) -> None:
    """The author's barriers keep the stores and the MMAs apart, in either memory."""
    is_only_lhs = all((access.op.name, access.operand) in _OF_LHS for access in buffer.accesses)
    if stages_of(buffer, kernel) > 1 or not is_only_lhs:
        raise Declined(f"{buffer} is more than one LHS")
    type_ = emit.smem_type(buffer.type.shape, buffer.type.element_type)
    offset, alias_id = _allocate(type_, kernel)
    for view in buffer.views:
        view.set_type(type_)
    for cast in buffer.layout_casts:
        emit.replace(cast, cast.operands[0])
    for op in buffer.slices:
        with ir.InsertionPoint(op), op.location:
            emit.replace(op, mosaic_gpu.slice_smem(type_, offset, alias_id=alias_id))
    for store in (access.op for access in buffer.accesses if access.op.name == STORE_TMEM):
        with ir.InsertionPoint(store), store.location:
            _store_for_mma(store.operands[0], store.operands[1], kernel)
        store.erase()
    kernel.refresh()


def _allocate(type_: ir.MemRefType, kernel: Kernel) -> tuple[int, int]:
    """The offset and the alias id of a new buffer."""
    allocator = Allocator(kernel)
    block = allocator.reserve(size_in_bytes(type_))
    allocator.require_fit()
    allocator.commit()
    return block.offset, allocator.new_alias_id()


def _store_for_mma(value: ir.Value, tile: ir.Value, kernel: Kernel) -> None:
    fence_store(mosaic_gpu.vector_store(value, tile, optimized=False), kernel)
    emit.proxy_fence(kernel.root, ".shared::cta")
    emit.warpgroup_barrier()
