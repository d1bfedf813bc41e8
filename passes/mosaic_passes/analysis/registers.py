"""The values that layout inference must give one register layout."""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.layouts import WGMMA_LAYOUT
from mosaic_passes.ir.ops import producer, uses

LAYOUT_CAST = "mosaic_gpu.layout_cast"
IOTA = "mosaic_gpu.broadcasted_iota"

_SPLATS = {"arith.constant", "vector.broadcast"}
# Ops that work with any layout and suggest none.
_INDIFFERENT = {
    *(VECTOR_LOAD, VECTOR_STORE, ASYNC_STORE_SMEM, IOTA),
    *("vector.reduction", "mosaic_gpu.debug_print", "mosaic_gpu.print_layout"),
}
_BRANCHES = {"scf.if", "scf.index_switch"}
_FOR_BOUNDS = 3


@dataclasses.dataclass
class RegisterGroup:
    values: set[ir.Value] = dataclasses.field(default_factory=set)
    # The indifferent ops that make or take the values.
    ends: list[ir.Operation] = dataclasses.field(default_factory=list)
    # Layouts that casts give to the values, and that casts convert them to.
    pinned: set[ir.Attribute] = dataclasses.field(default_factory=set)
    requested: set[ir.Attribute] = dataclasses.field(default_factory=set)
    # False once any op has a say in the layout.
    is_free: bool = True


def register_group(value: ir.Value) -> RegisterGroup:
    """The values tied to `value` by elementwise ops and control flow."""
    group, pending = RegisterGroup(), [value]
    splats: dict[ir.Value, bool] = {}
    while pending:
        value = pending.pop()
        # A splat converts to any layout, so it ties nothing together.
        if value in group.values or _is_splat(value, splats):
            continue
        group.values.add(value)
        pending += _tied_by_definition(value, group)
        for op, operand in uses(value):
            pending += _tied_by_use(op, operand, group)
    return group


def has_default_tiled_layout(vector: ir.VectorType) -> bool:
    """Whether one of the tiled layouts that inference tries unasked fits the shape."""
    rows, columns = WGMMA_LAYOUT.tiles[0]
    return vector.rank >= 2 and vector.shape[-2] % rows == 0 and vector.shape[-1] % columns == 0


def _is_elementwise(op: ir.Operation) -> bool:
    return op.name.startswith(("arith.", "math."))


def _vectors(op: ir.Operation) -> list[ir.Value]:
    return [v for v in (*op.operands, *op.results) if isinstance(v.type, ir.VectorType)]


def _is_splat(value: ir.Value, known: dict[ir.Value, bool]) -> bool:
    pending = [value]
    while pending:
        current = pending[-1]
        op = producer(current)
        inputs = []
        if op is None or op.name in _SPLATS:
            known[current] = op is not None
        elif op.name == LAYOUT_CAST:
            layout = op.attributes["new_layout"]
            known[current] = isinstance(layout, mosaic_gpu.WGSplatFragLayoutAttr)
        elif not _is_elementwise(op):
            known[current] = False
        else:
            operands = [v for v in op.operands if isinstance(v.type, ir.VectorType)]
            inputs = [v for v in operands if v not in known]
            if not inputs:
                known[current] = all(known[v] for v in operands)
        pending += inputs
        if not inputs:
            pending.pop()
    return known[value]


def _tied_by_definition(value: ir.Value, group: RegisterGroup) -> list[ir.Value]:
    op = producer(value)
    if op is None:
        owner = value.owner.owner.operation
        if owner.name == "scf.for":
            return _carried(owner, ir.BlockArgument(value).arg_number - 1)
    elif op.name == "scf.for" or op.name in _BRANCHES:
        return _carried(op, ir.OpResult(value).result_number)
    elif op.name == LAYOUT_CAST:
        group.pinned.add(op.attributes["new_layout"])
    return _tied_by_op(op, group)


def _tied_by_use(op: ir.Operation, operand: int, group: RegisterGroup) -> list[ir.Value]:
    if op.name == "scf.for":
        return _carried(op, operand - _FOR_BOUNDS)
    if op.name == "scf.yield" and (op.parent.name == "scf.for" or op.parent.name in _BRANCHES):
        return _carried(op.parent, operand)
    if op.name == LAYOUT_CAST:
        group.requested.add(op.attributes["new_layout"])
    return _tied_by_op(op, group)


def _tied_by_op(op: ir.Operation | None, group: RegisterGroup) -> list[ir.Value]:
    if op is not None and _is_elementwise(op):
        return _vectors(op)
    if op is not None and op.name in _INDIFFERENT:
        group.ends.append(op)
    else:
        group.is_free = False
    return []


def _carried(op: ir.Operation, index: int) -> list[ir.Value]:
    """The values that become result `index` of a loop or a branch."""
    blocks = [block for region in op.regions for block in region]
    values = [op.results[index]]
    values += [block.operations[len(block.operations) - 1].operands[index] for block in blocks]
    if op.name == "scf.for":
        values += [op.operands[_FOR_BOUNDS + index], blocks[0].arguments[1 + index]]
    return values
