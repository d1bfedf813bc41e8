"""Takes one step toward buffers in TMEM that consist of stages, and share their data with none."""

import itertools

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import LOAD_TMEM, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rewrites.common.allocator import DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome
from mosaic_passes.rewrites.fit.buffers import side_stores
from mosaic_passes.rewrites.fit.parts import by_way_of_smem, cut, merge, reductions, separate


def simplify_operands(mmas: list[Mma], kernel: Kernel) -> Outcome | None:
    values = (mma.operand(number) for mma in mmas for number in range(3))
    memrefs = (value for value in values if isinstance(value.type, ir.MemRefType))
    sides = (value for mma in mmas for value in list(mma.op.operands)[3:] if is_tmem(value.type))
    outcomes = itertools.chain(
        (simplify(buffer, kernel) for buffer in dict.fromkeys(map(kernel.buffer, memrefs))),
        (side_stores.stage(buffer, kernel) for buffer in dict.fromkeys(map(kernel.buffer, sides))),
        (by_way_of_smem.lhs_that_an_mma_wrote(mma, kernel) for mma in mmas),
    )
    return next(filter(None, outcomes), None)


def simplify(buffer: Buffer, kernel: Kernel) -> Outcome | None:
    """None if the buffer is as simple as it can be made."""
    if outcome := merge.merge(buffer, kernel):
        return outcome
    if not (is_tmem(buffer.type) and buffer.is_traced):
        return None
    loads = (access.op for access in buffer.accesses if access.op.name == LOAD_TMEM)
    if reducing := [load for load in loads if "reduce" in load.attributes]:
        return reductions.reduce_after_loading(reducing)
    if not cut.is_needed(buffer):
        return None
    try:
        return separate.separate(buffer, kernel) or cut.cut(buffer, kernel)
    except DoesNotFit:
        raise
    except Declined:
        return by_way_of_smem.whole_stages(buffer, kernel)
