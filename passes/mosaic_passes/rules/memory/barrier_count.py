"""A group holds at most 32 barriers, and a barrier expects at least one arrival.

`emit_pipeline` makes a group of `max_concurrent_steps` barriers.
"""

from mosaic_passes.hardware.memory_limits import MAX_BARRIERS_PER_GROUP
from mosaic_passes.rules.descriptions import Barriers
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule


def _check(barriers: Barriers) -> Finding | None:
    arrivals, group = barriers
    if arrivals < 1:
        return Finding(f"a barrier needs at least 1 arrival, but this one expects {arrivals}")
    if group <= MAX_BARRIERS_PER_GROUP:
        return None
    groups = -(-group // MAX_BARRIERS_PER_GROUP)
    return Finding(
        f"a group holds at most {MAX_BARRIERS_PER_GROUP} barriers, but this one has {group}",
        help=f"use at most {MAX_BARRIERS_PER_GROUP}, or allocate {groups} groups",
        limit=JAX_LIMIT,
    )


RULE = Rule(
    "barrier-count",
    conditions=(Condition(Barriers, _check),),
    help="use num_arrivals=1",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    checked_natively=True,
)
