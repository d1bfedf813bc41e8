"""Prefetches and cache policies, which change no result."""

import numpy as np

from mosaic_sim.machine.masks import WARPGROUP
from mosaic_sim.ops.decoding import Op, Step, instruction, without_effect
from mosaic_sim.ops.operands import writer

_PLACES = r"global|local|const|param(::\w+)?|shared(::\w+)?|tensormap|L[12](::\w+)?"
_BOXES = r"[1-5]d|tile(::gather4)?|im2col(::w(::128)?)?"

without_effect("prefetch", "prefetchu", "applypriority", ignores=[_PLACES])
without_effect("cp.async.bulk.prefetch", ignores=[_PLACES])
without_effect("cp.async.bulk.prefetch.tensor", ignores=(_PLACES, _BOXES))


@instruction("createpolicy")
def _create_policy(op: Op) -> Step:
    op.choice("range", "fractional", "cvt")
    op.ignore(_PLACES)
    write, opaque = writer(op.operands[0], op.choice("b64")), np.zeros(WARPGROUP, np.uint64)
    return lambda t: write(t, opaque)
