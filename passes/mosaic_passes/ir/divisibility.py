"""What is known to divide an index."""

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import constant_value, integer_attribute, outside_warp_map, producer

_MAX_DEPTH = 10
_ANY_OPERAND = {"arith.muli", "arith.andi"}
_EVERY_OPERAND = {
    *("arith.addi", "arith.subi", "arith.remui", "arith.remsi", "arith.index_cast", "arith.trunci"),
    *("arith.maxsi", "arith.minsi", "arith.maxui", "arith.minui", "arith.select"),
}


def is_multiple(value: ir.Value, power_of_two: int, depth: int = _MAX_DEPTH) -> bool:
    """Whether `value` is provably a multiple, by the facts that JAX's inference also uses."""
    if power_of_two == 1:
        return True
    value = outside_warp_map(value)
    if (constant := constant_value(value)) is not None:
        return constant % power_of_two == 0
    op = producer(value)
    if op is None or depth < 0:
        return False
    operands = list(op.operands)[op.name == "arith.select" :]
    known = (is_multiple(operand, power_of_two, depth - 1) for operand in operands)
    if op.name == "mosaic_gpu.assume_multiple":
        return integer_attribute(op, "multiple") % power_of_two == 0 or any(known)
    if op.name in _ANY_OPERAND:
        return any(known)
    return op.name in _EVERY_OPERAND and all(known)
