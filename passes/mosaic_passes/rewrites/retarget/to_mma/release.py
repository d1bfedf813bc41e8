"""Lets a kernel release and refill an operand as soon as it could after a `wgmma`.

That read SMEM through the async proxy, as TMA writes it, and for the whole warpgroup. Now each warp
reads by itself, through the generic proxy. So a proxy fence and a barrier follow the last read.
"""

from jaxlib.mlir import ir

from mosaic_passes.ir import vectors
from mosaic_passes.ir.views import VIEW_OPS
from mosaic_passes.rewrites.common import emit

# How the names of ops begin that neither write memory nor tell another thread anything.
_QUIET = (*vectors.ARITHMETIC, *vectors.MOVES, *VIEW_OPS, vectors.LAYOUT_CAST)
_QUIET += ("mosaic_gpu.optimization_barrier", "mosaic_gpu.slice_smem")


def last_of_each_run(mmas: list[ir.Operation]) -> set[ir.Operation]:
    """Where nothing can be released between two MMAs, one fence and barrier serve both."""
    all_of_them, last = set(mmas), set(mmas)
    for block in dict.fromkeys(op.block for op in mmas):
        latest = None
        for op in (each.operation for each in block):
            if op.name.startswith(_QUIET):
                continue
            is_mma = not op.regions and op in all_of_them
            if is_mma and latest:
                last.remove(latest)
            latest = op if is_mma else None
    return last


def finish_reads(mma: ir.Operation) -> None:
    emit.proxy_fence(mma, ".shared::cta")
    emit.warpgroup_barrier()
