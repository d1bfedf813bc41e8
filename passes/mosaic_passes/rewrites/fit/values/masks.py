"""Keeps the padding of values from reaching a result."""

import math
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.ops import integer_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.fit.axes import Padding


def neutral_element(reduction: ir.Operation) -> int | float:
    kind = str(reduction.attributes["kind"]).partition("<")[2].rstrip(">")
    element = reduction.operands[0].type.element_type
    half = 1 << element.width - 1
    return {
        **dict.fromkeys(("add", "or", "xor", "maxui"), 0),
        **dict.fromkeys(("and", "minui"), -1),
        **dict.fromkeys(("maximumf", "maxnumf"), -math.inf),
        **dict.fromkeys(("minimumf", "minnumf"), math.inf),
        **{"mul": 1, "maxsi": -half, "minsi": half - 1},
    }[kind]


def filled(value: ir.Value, paddings: Mapping[int, Padding], filler: int | float) -> ir.Value:
    """Emits `value` with `filler` in the padding of these dimensions."""
    for dim, padding in paddings.items():
        holds = padding.rank(_positions(value.type.shape, dim)).is_below(padding.limit)
        value = _select(holds, value, filler)
    return value


def _select(holds: ir.Value, value: ir.Value, filler: int | float) -> ir.Value:
    shape, element = value.type.shape, value.type.element_type
    if element.width != 8:
        return arith.select(holds, value, emit.splat(value.type, filler))
    # JAX selects only wider values. An 8-bit float is filled only with zero, which has no bit set.
    bytes_, words = (ir.VectorType.get(shape, emit.integer(bits)) for bits in (8, 16))
    is_float = isinstance(element, ir.FloatType)
    wide = arith.extsi(words, arith.bitcast(bytes_, value) if is_float else value)
    narrow = arith.trunci(bytes_, arith.select(holds, wide, emit.splat(words, int(filler))))
    return arith.bitcast(value.type, narrow) if is_float else narrow


def indices(iota: ir.Operation, padding: Padding) -> ir.Value:
    """Emits the author's index of each element, in the type of `iota`."""
    type_ = iota.result.type
    index = padding.element(_positions(type_.shape, integer_attribute(iota, "dimension"))).value
    if isinstance(type_.element_type, ir.FloatType):
        return arith.sitofp(type_, index)
    if type_.element_type.width == 32:
        return index
    return (arith.trunci if type_.element_type.width < 32 else arith.extui)(type_, index)


def _positions(shape: Sequence[int], dim: int) -> Index:
    type_ = ir.VectorType.get(shape, emit.integer(32))
    return Index(emit.keep_index(mosaic_gpu.broadcasted_iota(type_, dim)))
