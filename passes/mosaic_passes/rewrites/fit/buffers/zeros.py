"""Zeros for the padding of K in SMEM."""

import math
from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, is_transposed, owner
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing
from mosaic_passes.rewrites.common.allocator import ALIAS
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.team import Team
from mosaic_passes.rewrites.fit.buffers.smem import PaddedSmem
from mosaic_passes.rewrites.fit.choose.arrangement import Panel

_CHUNK_BYTES = 16
_OWN_SMEM = ".shared::cta"


def clear_at_start(kernel: Kernel, storages: list[tuple[PaddedSmem, int]]) -> None:
    """Zeroes whole buffers before the kernel begins. Each comes with an alias id to use.

    A buffer that has grown shares its memory with no other, so its padding then stays zero.
    """
    with ir.InsertionPoint.at_block_begin(kernel.root.regions[0].blocks[0]):
        for storage, alias_id in storages:
            type_ = emit.smem_type([storage.size], emit.integer(8))
            raw = mosaic_gpu.slice_smem(type_, storage.buffer.offset, alias_id=alias_id)
            owner(raw).attributes[ALIAS] = ir.UnitAttr.get()
            with emit.custom_primitive([raw], [Transforms()]) as ([view], _):
                addressing, chunks = Addressing(view, Transforms(), 8), storage.size // _CHUNK_BYTES
                threads = math.prod(kernel.block or ())
                _clear(addressing, threads, chunks, lambda i: [i * _CHUNK_BYTES])
        emit.proxy_fence(kernel.root, _OWN_SMEM)
        if math.prod(kernel.cluster or ()) > 1:
            # Other blocks copy into the buffers, after a cluster barrier that releases nothing.
            emit.ptx("fence.acq_rel.cluster;")
        emit.ptx("bar.sync 0;", convergent=True)


def clear_last_columns(mma: ir.Operation, panel: Panel, operand: ir.Value, first: int) -> None:
    """Zeroes what a copy has fetched beyond K, from column `first` to the end of `panel`."""
    is_rhs, bits = is_transposed(operand.type), element_bits(operand.type)
    chunk_bytes = math.gcd(_CHUNK_BYTES, first * bits // 8)
    per_chunk = 8 * chunk_bytes // bits
    chunks = -first % panel.width // per_chunk
    transforms = Transforms.for_mma(panel.swizzle, bits)
    team = Team.of(mma)

    def position(i: Index) -> list[Index]:
        row, column = i // chunks, i % chunks * per_chunk + first
        return [column, row] if is_rhs else [row, column]

    with emit.custom_primitive([operand], [transforms]) as ([view], _):
        rows = operand.type.shape[is_rhs]
        addressing = Addressing(view, transforms, bits)
        _clear(addressing, team.threads, rows * chunks, position, chunk_bytes)
        emit.proxy_fence(mma, _OWN_SMEM)
        team.synchronize()


def _clear(
    addressing: Addressing,
    threads: int,
    chunks: int,
    position: Callable[[Index], list[Index]],
    chunk_bytes: int = _CHUNK_BYTES,
) -> None:
    with emit.loop(emit.thread_in_warpgroup(threads), chunks, threads) as chunk:
        word = min(chunk_bytes, 4)
        zeros = emit.splat(ir.VectorType.get([chunk_bytes // word], emit.integer(8 * word)), 0)
        index = [part.value for part in position(Index(chunk))]
        llvm.store(zeros, addressing.pointer(index), alignment=chunk_bytes)
