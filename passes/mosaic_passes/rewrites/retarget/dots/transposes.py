"""The transposes that no MMA has taken in."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir import vectors
from mosaic_passes.rewrites.common import emit, staging
from mosaic_passes.rewrites.common.rewrite import Outcome, slow_in_loop
from mosaic_passes.rewrites.retarget.dots.sources import Source, untransposed
from mosaic_passes.rewrites.retarget.dots.tiles import Tiles


def replace(op: ir.Operation, tiles: Tiles) -> Outcome:
    value, order = untransposed(op.result)
    moved = [dim for dim in order if value.type.shape[dim] > 1]
    outcome = Outcome("folded the transpose into the load of its value")
    with ir.InsertionPoint(op), op.location:
        if moved == sorted(moved) or vectors.is_fill(value):
            result = vector.shape_cast(op.result.type, value)
            outcome = Outcome("made a reshape of the transpose")
        elif (result := _loaded_anew(op.result)) is None:
            wide = staging.widened(value)
            tile = tiles.get(value.type.shape, wide.type.element_type, op)
            tile.store(wide)
            loaded = mosaic_gpu.vector_load(emit.transpose(tile.view(), order), optimized=False)
            result = staging.narrowed(loaded, value.type.element_type)
            slow = slow_in_loop(
                [op],
                "a value passes through SMEM to be transposed",
                "transpose it where it is loaded, or compute its transpose in the first place",
            )
            outcome = Outcome("transposed the value by way of SMEM", slow=slow)
    emit.replace(op, result)
    return outcome


def _loaded_anew(value: ir.Value) -> ir.Value | None:
    """Right after the first load, when the memory still holds the same."""
    source = Source.of(value)
    if not source or vectors.bits_of(value.type.element_type) < 8:
        return None
    with ir.InsertionPoint.after(source.load):
        return mosaic_gpu.vector_load(source.view(), optimized=False)
