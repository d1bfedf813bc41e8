"""The rules for what feeds the tensor cores: buffers, copies and barriers."""

from mosaic_passes.rules.async_store import (
    atomic_type,
    cluster_index,
    signed_comparison,
)
from mosaic_passes.rules.copies import (
    copy_mismatch,
    tma_address,
    tma_alignment,
    tma_box,
    tma_contiguity,
    tma_ignored_start,
    tma_types,
    tmem_copy,
)
from mosaic_passes.rules.memory import (
    barrier_arrivals,
    barrier_count,
    reduction_scratch,
    smem_budget,
    swizzle_phase,
    tiling_shape,
    tmem_budget,
    tmem_shape,
    vector_alignment,
)
from mosaic_passes.rules.rule import Rule

RULES: tuple[Rule, ...] = (
    smem_budget.RULE,
    tmem_budget.RULE,
    tiling_shape.RULE,
    swizzle_phase.RULE,
    vector_alignment.RULE,
    tmem_shape.RULE,
    tma_alignment.RULE,
    tma_address.RULE,
    tma_box.RULE,
    tma_contiguity.RULE,
    tma_ignored_start.RULE,
    tma_types.RULE,
    tmem_copy.RULE,
    copy_mismatch.RULE,
    reduction_scratch.RULE,
    barrier_count.RULE,
    barrier_arrivals.RULE,
    atomic_type.RULE,
    signed_comparison.RULE,
    cluster_index.RULE,
)
