"""A load from TMEM that reduces cannot leave out padding. A reduction of its value can."""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math as math_ops
from jaxlib.mlir.dialects import vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signs
from mosaic_passes.ir.ops import integer_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Outcome

_Kind = vector.CombiningKind
# With the neutral element. For integers, "abs" says that they are unsigned.
_OF_FLOATS = {"max": (_Kind.MAXIMUMF, -math.inf), "min": (_Kind.MINIMUMF, math.inf)}
_OF_INTEGERS = {
    "max": (_Kind.MAXSI, -(2**31)),
    "min": (_Kind.MINSI, 2**31 - 1),
    "absmax": (_Kind.MAXUI, 0),
    "absmin": (_Kind.MINUI, -1),
}


def reduce_like(load: ir.Operation, loaded: ir.Value) -> ir.Value:
    """Emits the second result of `load`, from a value that stands for its first."""
    name = str(mosaic_gpu.TMEMLoadReduction(integer_attribute(load, "reduce")))
    is_float = isinstance(loaded.type.element_type, ir.FloatType)
    if not is_float and signs.is_signed(load) is False:
        name = f"abs{name[-3:]}"
    kind, neutral = _OF_FLOATS[name[-3:]] if is_float else _OF_INTEGERS[name]
    source = math_ops.absf(loaded) if is_float and name.startswith("abs") else loaded
    return vector.multi_reduction(kind, source, emit.splat(load.results[1].type, neutral), [1])


def reduce_after_loading(loads: list[ir.Operation]) -> Outcome:
    for load in loads:
        with ir.InsertionPoint(load), load.location:
            loaded = mosaic_gpu.AsyncLoadTmemOp(load.operands[0]).results[0]
            reduced = reduce_like(load, loaded)
        for old, new in zip(load.results, (loaded, reduced), strict=True):
            old.replace_all_uses_with(new)
        load.erase()
    return Outcome("took the reduction out of the load from TMEM")
