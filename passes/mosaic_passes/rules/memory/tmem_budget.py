"""A block's TMEM buffers must fit in 512 columns, or 576 on sm_107a.

A column holds 32 bits in each of 128 lanes. A 128-row buffer takes one column for each of its
own, or fewer if it is packed; a 64-row buffer takes half as many. The hardware rounds each
allocation up to a power of two, and Pallas makes one allocation for all of a kernel's buffers.
"""

from mosaic_passes.rules.descriptions import TmemUse
from mosaic_passes.rules.memory.allocations import table
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Condition, Finding, Rule


def _check(use: TmemUse) -> Finding | None:
    needed, available, allocations = use
    if needed <= available:
        return None
    excess = needed - available
    return Finding(
        f"the kernel needs {needed:,} columns of TMEM, {excess:,} more than the {available} that "
        "a block has",
        help=(
            f"free {excess:,} columns: use narrower or fewer accumulators, pack types of under 32 "
            "bits, or put buffers that are never live together in a plgpu.RefUnion"
        ),
        notes=table(allocations, needed, "columns", "alignment"),
    )


RULE = Rule(
    "tmem-budget",
    conditions=(Condition(TmemUse, _check),),
    help="use narrower or fewer accumulators",
    note=HARDWARE_LIMIT,
    once_per_kernel=True,
    doc=__doc__,
    checked_natively=True,
)
