"""Finds all that a kernel does with TMEM, and declines what registers cannot do."""

import re

from jaxlib.mlir import ir

from mosaic_passes.analysis import arithmetic
from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.analysis.outcomes import may_run
from mosaic_passes.analysis.register_requests import requests_of
from mosaic_passes.analysis.signals import WAITS
from mosaic_passes.hardware.launch_limits import most_registers_at_launch
from mosaic_passes.hardware.mma_limits import MAX_N
from mosaic_passes.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from mosaic_passes.ir import buffers, views
from mosaic_passes.ir.buffers import COPY_DATA, LOAD_TMEM, STORE_TMEM, TMEM_ALLOC, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, Mma
from mosaic_passes.ir.ops import (
    BRANCHES,
    INLINE_PTX,
    ancestors,
    attribute_value,
    element_bits,
    enclosing,
    is_tmem,
    owner,
    position,
    producer,
    ptx_of,
    walk,
)
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rules.layout.wording import pallas_name
from mosaic_passes.rules.mma.op_not_on_target import family_of

COMMIT = "mosaic_gpu.tcgen05_commit_arrive"
ACCESSES = TCGEN05_MMA, LOAD_TMEM, STORE_TMEM, COPY_DATA
# These mean nothing once there is no TMEM.
_BOOKKEEPING = (
    *(TMEM_ALLOC, "mosaic_gpu.tmem_dealloc", "mosaic_gpu.tmem_relinquish_alloc_permit"),
    *(buffers.SLICE_TMEM, views.TMEM_LAYOUT_CAST, views.SUBVIEW, "mosaic_gpu.print_layout"),
    *("nvvm.tcgen05.fence", "nvvm.tcgen05.wait"),
)
# The registers that ptxas wants for a wgmma, besides its accumulator.
_BESIDE_WGMMA = 26
_ORDERING_PTX = re.compile(r"\s*tcgen05\.(?:wait|fence)::[\w.]+;\s*")
# A thread of each warp, and the two ends of one.
_SOME_THREADS = (*range(0, WARPGROUP_THREADS, WARP_THREADS), WARP_THREADS - 1)


def require_plain_mmas(kernel: Kernel) -> None:
    if not kernel.warpgroups:
        raise Declined("the launch's block is not a known number of warpgroups")
    for op in kernel.ops(TCGEN05_MMA):
        if not (mma := Mma.of(op)):
            raise Declined("an operand of a tcgen05_mma is no matrix")
        kinds = {
            "sparse": mma.metadata is not None,
            "block-scaled": mma.scales,
            "collective": attribute_value(op, "collective"),
        }
        if kind := " and ".join(name for name, holds in kinds.items() if holds):
            raise Declined(f"{named(op)} is {kind}, and only a dense MMA of one block is replaced")
        (m, n), (rows, k), (depth, columns) = (mma.operand(i).type.shape for i in range(3))
        if (m, n, k) != (rows, columns, depth):
            raise Declined(f"the shapes of the operands of {named(op)} do not match")
    for op in kernel.ops(COMMIT, COPY_DATA):
        if attribute_value(op, "collective"):
            raise Declined(f"{named(op)} is collective, and so needs the TMEM of two blocks")


def require_registers(kernel: Kernel) -> None:
    """All else can spill, but not the accumulator of one instruction."""
    if not kernel.target or kernel.target.mma_family != "wgmma" or requests_of(kernel):
        return
    most = most_registers_at_launch(kernel.warpgroups or 1)
    for op in kernel.ops(TCGEN05_MMA):
        columns = min(op.operands[0].type.shape[1], MAX_N)
        if (needed := columns * element_bits(op.operands[0].type) // 64 + _BESIDE_WGMMA) > most:
            raise Declined(
                f"a wgmma of {columns} columns needs {needed} registers for {named(op)}, and a "
                f"block of {kernel.warpgroups} warpgroups has only {most} for each thread"
            )


def leftovers(kernel: Kernel) -> list[ir.Operation]:
    """The ops to erase once the accesses are gone, in program order."""
    found = []
    for op in walk(kernel.root):
        has_tmem = any(is_tmem(value.type) for value in (*op.operands, *op.results))
        if op.name == buffers.WARP_MAP or not (has_tmem or family_of(op) == "tcgen05"):
            continue
        is_inline = op.name == buffers.CUSTOM_PRIMITIVE or enclosing(op, buffers.CUSTOM_PRIMITIVE)
        is_ordering = op.name == INLINE_PTX and _ORDERING_PTX.fullmatch(ptx_of(op))
        if is_ordering or (op.name in _BOOKKEEPING and not (is_inline and has_tmem)):
            found.append(op)
        elif is_inline or not op.name.startswith(("mosaic_gpu.", "memref.", "scf.", "arith.")):
            raise Declined("its tcgen05 instructions come from inline_mgpu or from Lane semantics")
        elif op.name not in (*ACCESSES, COMMIT):
            raise Declined(f"{named(op)} has no counterpart in registers")
    return found


def buffers_in_use(kernel: Kernel) -> list[Buffer]:
    """Declines unless each of them can be values of its own."""
    operands = (value for op in kernel.ops(*ACCESSES) for value in op.operands)
    found = list(dict.fromkeys(kernel.buffer(v) for v in operands if is_tmem(v.type)))
    for buffer in found:
        sources = (op.operands[0] for op in buffer.slices) if buffer.slices else buffer.roots
        is_plain = buffer.is_traced and buffer.type.rank == 2 and all(map(_is_allocation, sources))
        if not is_plain or any(access.is_opaque for access in buffer.accesses):
            raise Declined(f"{buffer} is no plain part of an allocation of the kernel")
        for access in buffer.accesses:
            if len(access.view.dims) != 2 or access.view.extents[0].size != buffer.type.shape[0]:
                raise Declined(f"{named(access.op)} takes only some of the rows of {buffer}")
        if other := next(entangled_with(kernel, buffer), None):
            raise Declined(
                f"{buffer} shares its memory with {other}, and data may pass from one to the other"
            )
    return found


def _is_allocation(value: ir.Value) -> bool:
    op = owner(value)
    if op.name == views.TMEM_LAYOUT_CAST:
        return _is_allocation(op.operands[0])
    return op.name == TMEM_ALLOC


def warpgroups_at(kernel: Kernel, op: ir.Operation) -> list[int]:
    """Those of which some warp may run `op`."""
    threads = _threads_in(kernel, op.block)
    return sorted({thread // WARPGROUP_THREADS for thread in threads})


def warps_at(kernel: Kernel, op: ir.Operation) -> set[int]:
    """Those that may run `op`, by their number in a warpgroup."""
    return {thread % WARPGROUP_THREADS // WARP_THREADS for thread in _threads_in(kernel, op.block)}


def is_wait(op: ir.Operation) -> bool:
    """Whether it blocks until a barrier completes."""
    return op.name in WAITS or (op.name == INLINE_PTX and "mbarrier.try_wait" in ptx_of(op))


def runs_in_whole_warpgroups(kernel: Kernel, op: ir.Operation) -> bool:
    is_elected = any(_is_elected(o.operands[0], set()) for o in ancestors(op) if o.name in BRANCHES)
    expected = len(warpgroups_at(kernel, op)) * len(_SOME_THREADS)
    return not is_elected and len(_threads_in(kernel, op.block)) == expected


def require_whole_warpgroups(kernel: Kernel, op: ir.Operation) -> None:
    """All four warps hold rows of a value, and so all take part in a `wgmma`."""
    if not runs_in_whole_warpgroups(kernel, op):
        raise Declined(f"only some threads of a warpgroup issue {named(op)}, and wgmma needs all")


@derived
def _threads_in(kernel: Kernel, block: ir.Block) -> list[int]:
    firsts = range(0, (kernel.warpgroups or 1) * WARPGROUP_THREADS, WARPGROUP_THREADS)
    threads = (first + thread for first in firsts for thread in _SOME_THREADS)
    return [thread for thread in threads if may_run(kernel, block.operations[0].operation, thread)]


def _is_elected(condition: ir.Value, seen: set[ir.Value]) -> bool:
    if condition in seen or not arithmetic.is_integer(condition) or not (op := producer(condition)):
        return False
    seen.add(condition)
    return op.name == "nvvm.elect.sync" or any(_is_elected(each, seen) for each in op.operands)


def named(op: ir.Operation) -> str:
    line = position(op).line
    return f"the {pallas_name(op)}" + f" on line {line}" * bool(line)
