"""Brings the buffers of a kernel from before 0.12 into the form that the passes know.

JAX lowers the result exactly as it would the original.
"""

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_opt.jax_internals.releases import pallas
from mosaic_passes.ir.buffers import SLICE_SMEM, SLICE_TMEM, WARP_MAP
from mosaic_passes.ir.ops import attribute_value, uses, walk

_CAST = "mosaic_gpu.reinterpret_cast"


def modernize(module: ir.Operation) -> None:
    if not hasattr(mosaic_gpu, "ReinterpretCastOp"):
        return
    slices = [op for op in walk(module) if op.name in (SLICE_SMEM, SLICE_TMEM)]
    if not pallas.NUMBERS_SCOPED_BUFFERS:
        _tell_unions_apart(slices)
    for op in slices:
        _fold_casts(op)


def _tell_unions_apart(slices: list[ir.Operation]) -> None:
    """0.10 counts a union's members from 0 at each offset, and small ids mean scoped buffers."""
    ids: dict[object, int] = {}
    for op in slices:
        if (group := attribute_value(op, "alias_id")) is not None:
            new = ids.setdefault((op.name, attribute_value(op, "offset"), group), -1 - len(ids))
            op.attributes["alias_id"] = ir.IntegerAttr.get(op.attributes["alias_id"].type, new)


def _fold_casts(allocation: ir.Operation) -> None:
    """A tiled buffer is cut out in its tiled shape, and cast to its logical one at each use.

    JAX's canonicalizer turns each cast into a slice. The first one stays here too, unused, to
    mark where the buffer's life begins.
    """
    users = _users(allocation.result)
    types = {op.result.type if op.name == _CAST else None for op in users}
    if len(types) != 1 or None in types:
        return
    allocation.result.set_type(*types)
    for op, number in uses(allocation.result):
        fresh = allocation.clone(ip=ir.InsertionPoint(op)).result
        op.operands[number] = fresh
        _bypass_cast(op, number)


def _users(value: ir.Value) -> list[ir.Operation]:
    """Also those inside a `warp_map`, in place of that."""
    return [
        user
        for op, number in uses(value)
        for user in (_users(_argument(op, number)) if op.name == WARP_MAP else [op])
    ]


def _bypass_cast(op: ir.Operation, number: int) -> None:
    source = op.operands[number]
    if op.name == WARP_MAP:
        argument = _argument(op, number)
        argument.set_type(source.type)
        for inner in uses(argument):
            _bypass_cast(*inner)
    else:
        op.result.replace_all_uses_with(source)
        op.erase()


def _argument(warp_map: ir.Operation, number: int) -> ir.Value:
    return warp_map.regions[0].blocks[0].arguments[number]
