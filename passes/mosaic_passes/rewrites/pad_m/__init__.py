"""The `mosaic-pad-m` pass: runs a 64-row sparse MMA as the top half of a 128-row one.

             LHS            accumulator
    row   0  +--------+     +-----------+
             | author |  -> | author    |   TMEM lanes 0-63, which only warps 0 and 1 can read
    row  64  +--------+     +-----------+
             | junk   |  -> | junk      |   never read back
    row 128  +--------+     +-----------+

A row of the result depends on that row of the LHS alone, so the junk may be anything, NaN
included. Only the metadata of those rows must be legal.
"""

from jaxlib.mlir import ir

from mosaic_passes.driver.state import PassState
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.pad_m.group import FULL, HALF, PaddingGroup
from mosaic_passes.rewrites.pad_m.metadata import MetadataPadding
from mosaic_passes.rewrites.pad_m.smem_lhs import SmemLhsPadding
from mosaic_passes.rewrites.pad_m.tmem import CHUNK_COLUMNS, TmemPadding
from mosaic_passes.rules.mma import sparse_m


def _plan_memory(
    kernel: Kernel, state: PassState, group: PaddingGroup, chunk: int
) -> tuple[Allocator, list[SmemLhsPadding | TmemPadding]]:
    allocator = Allocator(kernel)
    steps: list[SmemLhsPadding | TmemPadding] = []
    steps += [SmemLhsPadding(kernel, allocator, buffer, group) for buffer in group.smem_lhs]
    steps += [TmemPadding(kernel, allocator, state, buffer, chunk) for buffer in group.tmem]
    allocator.require_fit()
    return allocator, steps


def _pad_to_full_height(op: ir.Operation, kernel: Kernel, state: PassState) -> Outcome:
    group = PaddingGroup(kernel, Mma(op))
    metadata = [MetadataPadding(kernel, family) for family in group.metadata]
    # Narrower chunks need less staging memory, and more barriers.
    for chunk in CHUNK_COLUMNS:
        try:
            allocator, steps = _plan_memory(kernel, state, group, chunk)
            break
        except Declined:
            if chunk == CHUNK_COLUMNS[-1]:
                raise

    cost = allocator.commit()
    for step in (*steps, *metadata):
        step.apply()
    subject = (
        "the sparse MMA" if len(group.mmas) == 1 else f"{len(group.mmas)} MMAs that share buffers"
    )
    return Outcome(f"padded {subject} from M={HALF} to M={FULL}", cost)


REWRITE = Rewrite("mosaic-pad-m", sparse_m.RULE, _pad_to_full_height)
