"""Each argument of `tcgen05_mma` must be in the memory that the tensor cores read it from.

The accumulator and the scales are in TMEM, the RHS is in SMEM, and the LHS is in either. The
barrier that the MMA arrives at must be made with `orders_tensor_core=True`, which adds the fences
that a wait for the tensor cores needs.
"""

from mosaic_passes.rules.descriptions import MmaPlacement
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule

_SPACES = {
    "acc": ("the accumulator", ("TMEM",)),
    "a": ("the LHS", ("SMEM", "TMEM")),
    "b": ("the RHS", ("SMEM",)),
    "a_scale": ("a_scale", ("TMEM",)),
    "b_scale": ("b_scale", ("TMEM",)),
}


def _check(placement: MmaPlacement) -> Finding | None:
    for parameter, (argument, allowed) in _SPACES.items():
        if (actual := placement.spaces.get(parameter)) not in (None, *allowed):
            return Finding(
                f"tcgen05_mma needs {argument} in {' or '.join(allowed)}, but it is in {actual}",
                help=f"allocate {argument} with plgpu.{allowed[0]}(...)",
            )
    if placement.barrier_orders_tensor_core:
        return None
    return Finding(
        "tcgen05_mma needs a barrier with orders_tensor_core=True, but this one has False",
        help="allocate it with plgpu.Barrier(orders_tensor_core=True)",
        limit=JAX_LIMIT,
    )


RULE = Rule(
    "mma-memory-space",
    conditions=(Condition(MmaPlacement, _check),),
    help="allocate each argument where tcgen05_mma reads it",
    note=HARDWARE_LIMIT,
    doc=__doc__,
)
