"""A group holds at most 32 barriers, and a barrier expects at least one arrival.

`emit_pipeline` makes a group of `max_concurrent_steps` barriers.
"""

from mosaic_passes.hardware.memory_limits import MAX_BARRIERS_PER_GROUP
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule


def check_group(barriers: int) -> Finding | None:
    if barriers <= MAX_BARRIERS_PER_GROUP:
        return None
    groups = -(-barriers // MAX_BARRIERS_PER_GROUP)
    return Finding(
        f"a group holds at most {MAX_BARRIERS_PER_GROUP} barriers, but this one has {barriers}",
        help=f"use at most {MAX_BARRIERS_PER_GROUP}, or allocate {groups} groups",
        limit=JAX_LIMIT,
    )


def check_arrivals(arrivals: int) -> Finding | None:
    if arrivals >= 1:
        return None
    return Finding(f"a barrier needs at least 1 arrival, but this one expects {arrivals}")


RULE = Rule("barrier-count", help="use num_arrivals=1", note=HARDWARE_LIMIT, doc=__doc__)
