"""The ops on values in registers: their names, and small questions about them."""

from jaxlib.mlir import ir

from mosaic_passes.analysis import reductions
from mosaic_passes.analysis.registers import LAYOUT_CAST
from mosaic_passes.ir import buffers
from mosaic_passes.ir.ops import producer, uses

MULTI_REDUCTION, REDUCTION = reductions.ALONG_AXIS, reductions.TO_SCALAR
SHAPE_CAST, SLICE = "vector.shape_cast", "vector.extract_strided_slice"
BROADCAST_IN_DIM = "mosaic_gpu.broadcast_in_dim"
BROADCASTS = (BROADCAST_IN_DIM, "vector.broadcast")
CONCAT, OPTIMIZATION_BARRIER = "mosaic_gpu.vector_concat", "mosaic_gpu.optimization_barrier"
LOADS = (buffers.VECTOR_LOAD, buffers.LOAD_TMEM)
STORES = (buffers.VECTOR_STORE, buffers.STORE_TMEM)


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def is_splat(value: ir.Value) -> bool:
    op = producer(value)
    return op is not None and (
        op.name == "arith.constant"
        or (op.name == "vector.broadcast" and not is_vector(op.operands[0]))
    )


def is_dead(op: ir.Operation) -> bool:
    """Pallas lowers every store to a swap, and leaves the dead load to the canonicalizer."""
    return op.name == buffers.VECTOR_LOAD and not uses(op.result)


def transferred(op: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """The vector and the memref of a load or a store."""
    return (op.results[0], op.operands[0]) if op.name in LOADS else (op.operands[0], op.operands[1])


def is_elementwise(op: ir.Operation) -> bool:
    return op.name.startswith(("arith.", "math.")) or op.name == LAYOUT_CAST


def is_flattened_to_reduce(op: ir.Operation) -> bool:
    return (
        op.name == SHAPE_CAST
        and op.operands[0].type.rank == 2
        and [user.name for user, _ in uses(op.result)] == [REDUCTION]
    )
