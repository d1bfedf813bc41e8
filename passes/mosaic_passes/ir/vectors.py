"""The ops on values in registers: their names, and small questions about them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import LOAD_TMEM, STORE_TMEM, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.ops import element_bits, integers_attribute, producer, uses

Vector: TypeAlias = "ir.Value[ir.VectorType]"

LAYOUT_CAST, IOTA = "mosaic_gpu.layout_cast", "mosaic_gpu.broadcasted_iota"
MULTI_REDUCTION, REDUCTION = "vector.multi_reduction", "vector.reduction"
SHAPE_CAST, SLICE = "vector.shape_cast", "vector.extract_strided_slice"
BROADCAST, BROADCAST_IN_DIM = "vector.broadcast", "mosaic_gpu.broadcast_in_dim"
CONCAT, CONSTANT = "mosaic_gpu.vector_concat", "arith.constant"
EXTRACT, INSERT = "vector.extract", "vector.insert_strided_slice"
CONTRACT, TRANSPOSE = "vector.contract", "vector.transpose"
DEBUG_PRINT = "mosaic_gpu.debug_print"
LOADS, STORES = (VECTOR_LOAD, LOAD_TMEM), (VECTOR_STORE, STORE_TMEM)
TERMINATORS = ("scf.yield", "scf.condition")
# How the names of the elementwise ops begin.
ARITHMETIC = ("arith.", "math.")
# These only put elements in other places.
MOVES = (SLICE, CONCAT, SHAPE_CAST, BROADCAST, BROADCAST_IN_DIM, EXTRACT, INSERT)
_WITHOUT_EFFECT = (
    *(*ARITHMETIC, *MOVES, IOTA, LAYOUT_CAST, MULTI_REDUCTION, REDUCTION, VECTOR_LOAD),
    TRANSPOSE,
)

# The operands of an `scf.for` before those that it carries.
FOR_BOUNDS = 3
_Sets = Iterable[tuple[ir.Value, ...]]


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def vectors_of(op: ir.Operation) -> list[Vector]:
    return [value for value in (*op.operands, *op.results) if is_vector(value)]


def bits_of(element: ir.Type) -> int:
    return element_bits(ir.VectorType.get([1], element))


def with_element(value: ir.Value, element: ir.Type) -> ir.Type:
    """The type of a vector or a scalar, with other elements."""
    return ir.VectorType.get(value.type.shape, element) if is_vector(value) else element


def broadcast_dims(op: ir.Operation) -> Sequence[int]:
    """Of the broadcast of a vector: the result's dimension for each of the operand's."""
    rank = op.result.type.rank
    trailing = range(rank - op.operands[0].type.rank, rank)
    return integers_attribute(op, "broadcast_dimensions") or trailing


def unused(ops: Sequence[ir.Operation]) -> list[ir.Operation]:
    """Those of `ops` that serve no effect, and the ops on their results. Users come first."""
    verdicts: dict[ir.Operation, bool] = {}

    def is_unused(op: ir.Operation) -> bool:
        if op not in verdicts:
            users = (user for result in op.results for user, _ in uses(result))
            verdicts[op] = op.name.startswith(_WITHOUT_EFFECT) and all(map(is_unused, users))
        return verdicts[op]

    for op in reversed(ops):
        is_unused(op)
    return [op for op, verdict in verdicts.items() if verdict]


def is_fill(value: ir.Value) -> bool:
    """Whether it is a constant, or a scalar that is broadcast."""
    op = producer(value)
    return op is not None and (
        op.name == CONSTANT or (op.name == BROADCAST and not is_vector(op.operands[0]))
    )


def is_flattened_to_reduce(op: ir.Operation) -> bool:
    """Whether `op` flattens a matrix, as Pallas does to reduce it to a scalar."""
    return (
        op.name == SHAPE_CAST
        and op.operands[0].type.rank == 2
        and element_bits(op.result.type) > 8
        and [user.name for user, _ in uses(op.result)] == [REDUCTION]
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
