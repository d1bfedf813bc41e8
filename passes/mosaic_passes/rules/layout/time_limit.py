"""JAX's layout inference has not ended within the time limit.

The search backtracks, so it can run for minutes. All searches in one call of `check`, `compile` or
`simulate` are stopped after 30 s together, unless `time_limit=` sets another limit. Under `enable`,
`SimulatedGpu` and the commands, each kernel has the limit to itself. A search that keeps meeting
dead ends leaves a third of the time for what follows: finding the op at which it gets stuck, or
with `legalize=True` choosing the layouts. Under a shorter limit, those go on until 4 s are spent.

A very large kernel, or a function with many, may be valid and only need more time. Each
`plgpu.layout_cast`, and each `transforms=` on a buffer, leaves JAX less to search.
"""

from jaxlib.mlir import ir

from mosaic_passes.rules.layout.layout_inference import FIX
from mosaic_passes.rules.layout.wording import describe
from mosaic_passes.rules.rule import Finding, Rule

RULE = Rule(
    "time-limit",
    help="raise the limit with time_limit=SECONDS or --time-limit=SECONDS",
    note="the kernel may be valid, but a long search usually has no solution",
    fix=FIX,
    doc=__doc__,
)


def explain(
    seconds: float, spent_on_others: float, stuck_at: ir.Operation | None, remedy: str | None
) -> Finding:
    message = f"layout inference did not end within the time limit of {seconds:g} s"
    if round(spent_on_others, 1):
        message += f", of which the function's earlier kernels took {spent_on_others:.1f} s"
    if stuck_at is not None:
        message += f"; it gets stuck at {describe(stuck_at)}"
    remedy = remedy or "set layouts with plgpu.layout_cast to shorten the search"
    return Finding(message, f"{remedy}; or {RULE.help}")
