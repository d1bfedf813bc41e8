"""`cvt`."""

from mosaic_sim.decoding import Op, Step, elementwise, instruction
from mosaic_sim.types import DTYPES


@instruction("cvt")
def _convert(op: Op) -> Step:
    types = [name for name in DTYPES if DTYPES[name].kind in "iu" and name[1:].isdigit()]
    result, source = op.choice(*types), op.choice(*types)
    dtype = DTYPES[result]
    return elementwise(op, lambda a: a.astype(dtype), result, source)
