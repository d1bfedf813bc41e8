"""A copy's source and destination must have one shape and one element type.

That holds for TMA copies, for `async_store_smem` and for copies of data to TMEM. None of them
converts or broadcasts. A partitioned load's source spans the buffers of both blocks.
"""

from collections.abc import Sequence

from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def check_elements(copy: str, source: str, destination: str) -> Finding | None:
    if source == destination:
        return None
    return Finding(
        f"{copy} cannot convert {source} to {destination}",
        help=f"give both sides the type {source}, and convert the values in registers",
    )


def check_shapes(copy: str, source: Sequence[int], wanted: Sequence[int]) -> Finding | None:
    """`wanted` is the shape of the source that would fill the destination."""
    if tuple(source) == tuple(wanted):
        return None
    actual, required = (format_shape(shape) or "a scalar" for shape in (source, wanted))
    return Finding(
        f"{copy} needs a source of {required} to fill its destination, but the source is {actual}",
        help=f"make the source {required}, or slice or resize the destination to take {actual}",
    )


RULE = Rule("copy-mismatch", help="give both sides one type", note=HARDWARE_LIMIT, doc=__doc__)
