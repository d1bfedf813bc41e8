"""A block's buffers and barriers must fit in the GPU's shared memory.

A block may use 163 KiB on sm_80, 99 KiB on sm_86, sm_89, sm_120 and sm_121, and 227 KiB on the
rest. Pallas starts each buffer at a multiple of 1,024 bytes. The buffers of nested `run_scoped`
calls add up, those of successive calls share memory, and `emit_pipeline` holds each block
`max_concurrent_steps` times.

If one pipeline can free enough, the help names its buffers and the most stages that fit. Where two
stages are still too many, it also says how much smaller they would have to be.
"""

from mosaic_passes.hardware.memory_limits import SMEM_ALIGNMENT
from mosaic_passes.ir.ops import round_up
from mosaic_passes.rules.descriptions import SmemUse
from mosaic_passes.rules.memory.allocations import table
from mosaic_passes.rules.memory.fewer_stages import fewer_stages
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Condition, Finding, Rule


def _check(use: SmemUse) -> Finding | None:
    needed, available, allocations, gpu = use
    if needed <= available:
        return None
    excess = needed - available
    way = fewer_stages(allocations, excess) or "use smaller tiles or fewer pipeline stages"
    return Finding(
        f"the kernel needs {needed:,} bytes of SMEM, {excess:,} more than the {available:,} that "
        f"{gpu} gives a block",
        help=(
            f"free {round_up(excess, SMEM_ALIGNMENT):,} bytes: {way}; or put buffers that are "
            "never live together in a plgpu.RefUnion"
        ),
        notes=table(allocations, needed, "bytes", "barriers, alignment and JAX's own scratch"),
    )


RULE = Rule(
    "smem-budget",
    conditions=(Condition(SmemUse, _check),),
    help="use smaller tiles or fewer pipeline stages",
    note=HARDWARE_LIMIT,
    once_per_kernel=True,
    doc=__doc__,
)
