"""A block's TMEM buffers must fit in 512 columns.

A column holds 32 bits in each of 128 lanes. A 128-row buffer takes one column for each of its
own, or fewer if it is packed; a 64-row buffer takes half as many. The hardware rounds each
allocation up to a power of two, and Pallas makes one allocation for all of a kernel's buffers.
"""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware.targets import TMEM_LANES, tmem_allocated_columns
from mosaic_passes.ir.buffers import SLICE_TMEM, TMEM_ALLOC
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value, format_shape, position, precedes
from mosaic_passes.rules.memory.allocations import Allocation, table
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def check_budget(needed: int, available: int, allocations: Sequence[Allocation]) -> Finding | None:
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


def _allocation(op: ir.Operation) -> Allocation:
    type_ = op.result.type
    cells = math.prod(type_.shape) // max(attribute_value(op, "packing") or 1, 1)
    description = f"{format_shape(type_.shape)} {type_.element_type}"
    return Allocation(description, -(-cells // TMEM_LANES), position(op))


def _live_at(op: ir.Operation, kernel: Kernel) -> list[ir.Operation]:
    """The allocations that surely hold their columns once `op` has run."""
    if any(precedes(free, op) for free in kernel.ops("mosaic_gpu.tmem_dealloc")):
        return [op]
    earlier = (o for o in kernel.ops(TMEM_ALLOC) if o.block == op.block and precedes(o, op))
    return [*earlier, op]


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not kernel.target or not kernel.target.tmem_columns:
        return None
    allocations = [_allocation(live) for live in _live_at(op, kernel)]
    if len(allocations) > 1:
        sizes = (tmem_allocated_columns(a.size) for a in allocations)
        return check_budget(sum(sizes), kernel.target.tmem_columns, allocations)
    slices = [Allocation.of(buffer) for buffer in kernel.buffers(SLICE_TMEM)]
    return check_budget(allocations[0].size, kernel.target.tmem_columns, slices or allocations)


RULE = Rule(
    "tmem-budget",
    candidates=lambda kernel: kernel.ops(TMEM_ALLOC),
    check=_check,
    help="use narrower or fewer accumulators",
    note=HARDWARE_LIMIT,
    once_per_kernel=True,
    doc=__doc__,
    checked_natively=True,
)
