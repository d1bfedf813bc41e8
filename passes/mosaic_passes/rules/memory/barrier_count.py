"""A group holds at most 32 barriers, and a barrier counts from 1 to 2^20 - 1 arrivals.

Each of a warpgroup's 128 threads arrives on its own, unless the barrier has
`orders_tensor_core=True`, so `num_arrivals` is otherwise at most 8,191. `emit_pipeline` makes a
group of `max_concurrent_steps` barriers.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.ops import attribute_value
from mosaic_passes.rules.memory.limits import MAX_ARRIVALS, MAX_BARRIERS_PER_GROUP
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule
from mosaic_passes.targets import WARPGROUP_THREADS


def check_group(barriers: int) -> Finding | None:
    if barriers <= MAX_BARRIERS_PER_GROUP:
        return None
    groups = -(-barriers // MAX_BARRIERS_PER_GROUP)
    return Finding(
        f"a group holds at most {MAX_BARRIERS_PER_GROUP} barriers, but this one has {barriers}",
        help=f"use at most {MAX_BARRIERS_PER_GROUP}, or allocate {groups} groups",
        limit=JAX_LIMIT,
    )


def check_arrivals(arrivals: int, orders_tensor_core: bool) -> Finding | None:
    most = MAX_ARRIVALS // (1 if orders_tensor_core else WARPGROUP_THREADS)
    if 1 <= arrivals <= most:
        return None
    return Finding(
        f"a barrier counts from 1 to {most:,} arrivals, but this one expects {arrivals:,}",
        help=f"use num_arrivals={most}, and wait in rounds" if arrivals > 0 else None,
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    arrivals = attribute_value(op, "arrival_count")
    orders_tensor_core = bool(attribute_value(op, "orders_tensor_core"))
    return None if arrivals is None else check_arrivals(arrivals, orders_tensor_core)


RULE = Rule(
    "barrier-count",
    candidates=lambda kernel: kernel.ops("mosaic_gpu.initialize_barrier"),
    check=_check,
    help="use num_arrivals=1",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    checked_natively=True,
)
