"""A TMA copy fills or reads one contiguous stretch of SMEM.

Any window of the GMEM array will do, but in SMEM only the leading dimensions may be sliced: a
range of columns is not contiguous, even in a tiled buffer, unless it lies in one row of tiles.
"""

from mosaic_passes.hardware.memory_limits import MMA_RULES
from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.descriptions import TmaSmemView
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Condition, Finding, Rule


def check_view(view: TmaSmemView) -> Finding | None:
    shape, strides = view
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != dense:
            return Finding(
                f"a TMA copy needs a contiguous SMEM view, but this one, {format_shape(shape)} in "
                f"memory, has a stride of {stride} elements where {dense} is needed"
            )
        dense *= size
    return None


RULE = Rule(
    "tma-contiguity",
    conditions=(Condition(TmaSmemView, check_view, ("smem",)),),
    help="give the buffer a leading dimension with one entry for each part, and index that",
    note=HARDWARE_LIMIT,
    fix="make the copy another way",
    doc=__doc__,
    follows=(*MMA_RULES, "tiling-shape", "tma-alignment", "tma-address", "copy-mismatch"),
)
