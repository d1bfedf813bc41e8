"""A block's buffers and barriers must fit in the GPU's shared memory.

A block may use 227 KiB on sm_90a, sm_100a and sm_103a, and 99 KiB on sm_120. Pallas starts each
buffer at a multiple of 1,024 bytes. The buffers of nested `run_scoped` calls add up, those of
successive calls share memory, and `emit_pipeline` holds each block `max_concurrent_steps` times.
"""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware.memory_limits import SMEM_ALIGNMENT
from mosaic_passes.ir.buffers import SLICE_SMEM, Buffer
from mosaic_passes.ir.kernel import LAUNCH, Kernel
from mosaic_passes.ir.ops import round_up
from mosaic_passes.rules.memory.allocations import Allocation, table
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def check_budget(
    needed: int, available: int, gpu: str, allocations: Sequence[Allocation]
) -> Finding | None:
    if needed <= available:
        return None
    excess = needed - available
    return Finding(
        f"the kernel needs {needed:,} bytes of SMEM, {excess:,} more than the {available:,} that "
        f"{gpu} gives a block",
        help=(
            f"free {round_up(excess, SMEM_ALIGNMENT):,} bytes: use smaller tiles or fewer pipeline "
            "stages, or put buffers that are never live together in a plgpu.RefUnion"
        ),
        notes=table(allocations, needed, "bytes", "barriers, alignment and JAX's own scratch"),
    )


def _data_buffers(kernel: Kernel) -> list[Buffer]:
    """Leaves out the barriers, and the unused slice that spans all of Pallas's buffers."""
    buffers = (
        buffer
        for buffer in kernel.buffers(SLICE_SMEM)
        if (buffer.accesses or buffer.alias_id is not None)
        and buffer.type.rank
        and "barrier" not in str(buffer.type.element_type)
    )
    return sorted(buffers, key=lambda buffer: -buffer.footprint)


def _candidates(kernel: Kernel) -> list[ir.Operation]:
    if not kernel.target or (kernel.smem_bytes or 0) <= kernel.target.smem_bytes:
        return []
    # The launch stands in if the canonicalizer removes the buffer.
    return [*(buffer.slices[0] for buffer in _data_buffers(kernel)[:1]), *kernel.ops(LAUNCH)]


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    target, needed = kernel.target, kernel.smem_bytes
    if not target or not needed:
        return None
    allocations = [Allocation.of(buffer) for buffer in _data_buffers(kernel)]
    return check_budget(needed, target.smem_bytes, target.name, allocations)


RULE = Rule(
    "smem-budget",
    candidates=_candidates,
    check=_check,
    help="use smaller tiles or fewer pipeline stages",
    note=HARDWARE_LIMIT,
    once_per_kernel=True,
    doc=__doc__,
)
