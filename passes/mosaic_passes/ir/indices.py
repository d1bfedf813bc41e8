"""The value of an index that is a constant."""

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import constant_value, outside_warp_map, producer

_CASTS = ("arith.index_cast", "arith.index_castui")


def constant_index(value: ir.Value) -> int | None:
    """Looks through the casts that Pallas puts between `index` and `i32`."""
    value = outside_warp_map(value)
    op = producer(value)
    return constant_index(op.operands[0]) if op and op.name in _CASTS else constant_value(value)
