"""A barrier that expects more than 2^20 - 1 arrivals compiles, and its behavior is undefined.

Each of a warpgroup's 128 threads arrives on its own, unless the barrier has
`orders_tensor_core=True`, so `num_arrivals` is otherwise at most 8,191.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware.memory_limits import MAX_ARRIVALS
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.buffers import INITIALIZE_BARRIER
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value, precedes, uses
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def _first_use(initialize: ir.Operation) -> ir.Operation:
    """Pallas initializes barriers at no line of the user's, so their first use stands in."""
    first, pending, seen = initialize, [initialize.operands[0]], {initialize}
    while pending:
        for op in {op for op, _ in uses(pending.pop())} - seen:
            seen.add(op)
            if not op.name.startswith("mosaic_gpu."):
                pending += op.results
            elif first == initialize or precedes(op, first):
                first = op
    return first


def _findings(kernel: Kernel) -> dict[ir.Operation, Finding]:
    findings = {}
    for op in kernel.ops(INITIALIZE_BARRIER):
        arrivals = attribute_value(op, "arrival_count") or 0
        threads = 1 if attribute_value(op, "orders_tensor_core") else WARPGROUP_THREADS
        if arrivals > (most := MAX_ARRIVALS // threads):
            findings[_first_use(op)] = Finding(
                f"a barrier counts at most {most:,} arrivals, but this one expects {arrivals:,}",
                help=f"use num_arrivals={most} or fewer, and wait in rounds",
            )
    return findings


RULE = Rule(
    "barrier-arrivals",
    candidates=lambda kernel: list(_findings(kernel)),
    check=lambda op, kernel: _findings(kernel).get(op),
    help="expect fewer arrivals",
    note=HARDWARE_LIMIT,
    severity="warning",
    doc=__doc__,
)
