"""The slowest ways to use a buffer in TMEM, which suit it whatever its padding is to be.

a load of a part     stage --load--> SMEM --load the part--> value
a store of a part    stage --load--> SMEM <--store the part-- value, and back to the stage
an LHS               stage --load--> SMEM --threads--> relay --MMA--> accumulator
"""

from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import aliasing
from mosaic_passes.analysis.runners import groups_that_run
from mosaic_passes.analysis.stages import stages_of, start_facts
from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import COPY_DATA, LOAD_TMEM, STORE_TMEM, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_tmem, position, size_in_bytes
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Cost, Outcome, slow_in_loop
from mosaic_passes.rewrites.common.staging import Staging, fence_store, read
from mosaic_passes.rewrites.common.team import Team
from mosaic_passes.rewrites.fit import relay
from mosaic_passes.rewrites.fit.buffers import tmem
from mosaic_passes.rewrites.fit.buffers.storage import Start, start_of
from mosaic_passes.rewrites.fit.parts.cut import outermost

_BARRIERS = 64


def whole_stages(buffer: Buffer, kernel: Kernel) -> Outcome | None:
    """None if an MMA takes a part too, or if a whole stage would race with another's part."""
    parts = [a for a in buffer.accesses if any(tmem.is_partial(buffer, a.view, d) for d in (0, 1))]
    names = {access.op.name for access in parts}
    teams = {n for access in parts for n in groups_that_run(kernel, access.op, WARPGROUP_THREADS)}
    if not parts or names - {LOAD_TMEM, STORE_TMEM} or (STORE_TMEM in names and len(teams) > 1):
        return None
    if any(aliasing.not_proven_apart(kernel, buffer)):
        return None
    allocator, shape = Allocator(kernel), [stages_of(buffer, dim).size for dim in range(2)]
    type_ = emit.smem_type(shape, buffer.type.element_type)
    # Between the two stores, a later rewrite may need the staging memory for the part.
    new_tile = (
        _own_tile(allocator, type_)
        if STORE_TMEM in names
        else Staging(allocator, shape, type_.element_type).view
    )
    allocator.require_fit()
    cost = allocator.commit()
    what = f"parts of {buffer} pass through SMEM"
    slow = slow_in_loop([access.op for access in parts], what, "load and store whole stages")
    for access in parts:
        op = access.op
        with ir.InsertionPoint(op), op.location:
            corner, within = zip(*(_place(buffer, access, dim) for dim in range(2)), strict=True)
            stage = emit.subview(outermost(access.view.value), corner, shape)
            _write(_loaded(stage), tile := new_tile(), kernel)
            part = emit.subview(tile, within, access.view.value.type.shape)
            if op.name == LOAD_TMEM:
                op.results[0].replace_all_uses_with(read(part, None))
            else:
                _write(op.operands[0], part, kernel)
                emit.clone(op, {0: read(tile, None), 1: stage})
                emit.ptx("tcgen05.wait::st.sync.aligned;", convergent=True)
                emit.warpgroup_barrier()
        op.erase()
    return Outcome(f"took the parts of {buffer} from whole stages, by way of SMEM", cost, slow=slow)


def _own_tile(allocator: Allocator, type_: ir.MemRefType) -> Callable[[], ir.Value]:
    block, alias_id = allocator.reserve(size_in_bytes(type_)), allocator.new_alias_id()
    return lambda: emit.with_transforms(
        mosaic_gpu.slice_smem(type_, block.offset, alias_id=alias_id), Transforms()
    )


def _write(value: ir.Value, view: ir.Value, kernel: Kernel) -> None:
    fence_store(mosaic_gpu.vector_store(value, view, optimized=False), kernel)


def _place(buffer: Buffer, access: Access, dim: int) -> tuple[Start, Start]:
    """Emits where the stage of an access starts, and where the access does in that."""
    stages, extent = stages_of(buffer, dim), access.view.extents[dim]
    modulus, remainder, _ = start_facts(buffer, extent)
    start = tmem.as_index(
        start_of(extent, -stages.origin) if modulus else remainder - stages.origin
    )
    if stages.number == 1:
        return stages.origin, tmem.as_start(start)
    corner = tmem.total(start // stages.pitch * stages.pitch, stages.origin)
    return tmem.as_start(corner), tmem.as_start(start % stages.pitch)


def lhs_that_an_mma_wrote(first: Mma, kernel: Kernel) -> Outcome | None:
    """Its padding of K would be junk. Only a whole warpgroup can load it, and only its own."""
    lhs = first.operand(LHS)
    if not is_tmem(lhs.type) or first.product.collective:
        return None
    buffer = kernel.buffer(lhs)
    mmas = [
        Mma(access.op)
        for access in buffer.accesses
        if Mma.of(access.op) and access.operand == LHS
        if (position(access.op), Mma(access.op).product) == (position(first.op), first.product)
    ]
    is_written = any(access.may_write and Mma.of(access.op) for access in buffer.accesses)
    # An MMA needs no wait after a copy, but a load does.
    if (
        not is_written
        or COPY_DATA in buffer.accessed_by
        or any(Team.of(m.op).is_warp for m in mmas)
    ):
        return None
    allocator = Allocator(kernel)
    staging = Staging(allocator, lhs.type.shape, lhs.type.element_type)
    # The relay has to fit too, with a barrier for each warpgroup, before the IR changes.
    trial = Allocator(kernel)
    for size in (
        allocator.added_smem,
        size_in_bytes(lhs.type) * (kernel.warpgroups or 1),
        _BARRIERS,
    ):
        trial.reserve(size)
    trial.require_fit()
    cost = allocator.commit()
    for mma in mmas:
        with ir.InsertionPoint(mma.op), mma.op.location:
            staging.write(_loaded(mma.operand(LHS)), tile := staging.view())
        mma.op.operands[LHS] = tile
    kernel.refresh()
    edit = "load the accumulator, and store it to an LHS of its own"
    relayed = relay.relay([relay.Request(Mma(first.op), LHS, "", edit)], kernel)
    cost = Cost(cost.smem_bytes + relayed.cost.smem_bytes)
    return Outcome(f"took the LHS from {buffer} to SMEM: an MMA writes it", cost, slow=relayed.slow)


def _loaded(view: ir.Value) -> ir.Value:
    value = mosaic_gpu.AsyncLoadTmemOp(view).results[0]
    emit.ptx("tcgen05.wait::ld.sync.aligned;", convergent=True)
    return value
