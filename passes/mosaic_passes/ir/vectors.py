"""The ops on values in registers: their names, and small questions about them."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.ops import producer

Vector: TypeAlias = "ir.Value[ir.VectorType]"

LAYOUT_CAST, IOTA = "mosaic_gpu.layout_cast", "mosaic_gpu.broadcasted_iota"
MULTI_REDUCTION, REDUCTION = "vector.multi_reduction", "vector.reduction"
SHAPE_CAST, SLICE = "vector.shape_cast", "vector.extract_strided_slice"
BROADCAST, BROADCAST_IN_DIM = "vector.broadcast", "mosaic_gpu.broadcast_in_dim"
CONCAT, CONSTANT = "mosaic_gpu.vector_concat", "arith.constant"
LOADS, STORES = (VECTOR_LOAD, LOAD_TMEM), (VECTOR_STORE, STORE_TMEM)
TERMINATORS = ("scf.yield", "scf.condition")
# How the names of the elementwise ops begin.
ARITHMETIC = ("arith.", "math.")

# The operands of an `scf.for` before those that it carries.
FOR_BOUNDS = 3
_Sets = Iterable[tuple[ir.Value, ...]]


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def vectors_of(op: ir.Operation) -> list[Vector]:
    return [value for value in (*op.operands, *op.results) if is_vector(value)]


def is_fill(value: ir.Value) -> bool:
    """Whether it is a constant, or a scalar that is broadcast."""
    op = producer(value)
    return op is not None and (
        op.name == CONSTANT or (op.name == BROADCAST and not is_vector(op.operands[0]))
    )


def transferred(op: ir.Operation) -> tuple[Vector, "ir.Value[ir.MemRefType]"]:
    """The vector and the memref of a load or a store."""
    return (op.results[0], op.operands[0]) if op.name in LOADS else (op.operands[0], op.operands[1])


def yielded(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def _through_for(op: ir.Operation) -> _Sets:
    body = op.regions[0].blocks[0]
    initial, arguments = list(op.operands)[FOR_BOUNDS:], list(body.arguments)[1:]
    return zip(op.results, initial, arguments, yielded(body), strict=False)


def _through_while(op: ir.Operation) -> _Sets:
    before, after = (region.blocks[0] for region in op.regions)
    yield from zip(op.operands, before.arguments, yielded(after), strict=False)
    yield from zip(op.results, after.arguments, yielded(before)[1:], strict=False)


def _through_branches(op: ir.Operation) -> _Sets:
    blocks = (block for region in op.regions for block in region)
    return zip(op.results, *map(yielded, blocks), strict=False)


# For each op that passes values on as they are: the sets of values that stand for one another.
PASSING_ON: dict[str, Callable[[ir.Operation], _Sets]] = {
    "scf.for": _through_for,
    "scf.while": _through_while,
    "scf.if": _through_branches,
    "scf.index_switch": _through_branches,
    "mosaic_gpu.optimization_barrier": lambda op: zip(op.operands, op.results, strict=False),
}
