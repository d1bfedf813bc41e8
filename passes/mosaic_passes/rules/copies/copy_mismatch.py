"""A copy's source and destination must have one shape and one element type.

That holds for TMA copies, for `async_store_smem` and for copies of data to TMEM. None of them
converts or broadcasts. A partitioned load's source spans the buffers of both blocks.
"""

from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.descriptions import CopyEnds
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Condition, Finding, Rule


def _check(ends: CopyEnds) -> Finding | None:
    copy, source, destination, *shapes = ends
    if source != destination:
        return Finding(
            f"{copy} cannot convert {source} to {destination}",
            help=f"give both sides the type {source}, and convert the values in registers",
        )
    actual, required = (format_shape(shape) or "a scalar" for shape in shapes)
    if actual == required:
        return None
    return Finding(
        f"{copy} needs a source of {required} to fill its destination, but the source is {actual}",
        help=f"make the source {required}, or slice or resize the destination to take {actual}",
    )


RULE = Rule(
    "copy-mismatch",
    conditions=(Condition(CopyEnds, _check),),
    help="give both sides one type",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    checked_natively=True,
)
