"""Which registers can differ between two clusters that have so far taken the same path."""

from collections import defaultdict

from mosaic_sim.checks.dataflow import reachable
from mosaic_sim.ptx.syntax import (
    Address,
    Instruction,
    Module,
    Operand,
    Special,
    Symbol,
    Vector,
    register_slots,
)

# Their results follow from their operands. Those of any other instruction are taken to vary.
_FUNCTIONS = {
    *("add", "sub", "mul", "mad", "div", "rem", "min", "max", "neg", "abs", "setp", "selp"),
    *("and", "or", "xor", "not", "lop3", "shl", "shr", "shf", "bfe", "bfi", "prmt"),
    *("mov", "cvt", "cvta", "mapa", "shfl", "elect", "vote"),
}
# These leave their first operand as it is, or set it to true.
_NO_RESULTS = ("bar.sync", "bar.arrive", "mbarrier.try_wait")
_SAME_IN_EACH_CLUSTER = ("%tid", "%ntid", "%lane", "%warpid", "%cluster_", "%nctaid", "%nclusterid")


def varying_registers(module: Module) -> set[int]:
    """By their slots. They depend on the place in the grid, or on what memory holds."""
    signatures = (operand for each in module.functions for operand in (*each.inputs, *each.outputs))
    varying = [*register_slots(signatures)]
    derived: dict[int, list[int]] = defaultdict(list)
    for instruction in module.instructions:
        first = instruction.operands[:1]
        if not first or isinstance(first[0], Address) or instruction.opcode.startswith(_NO_RESULTS):
            continue
        targets = [*register_slots(first)]
        if _is_function_of_registers(instruction):
            for slot in instruction.registers():
                derived[slot] += targets
        else:
            varying += targets
    return reachable(varying, derived)


def can_vary(operand: Operand, varying: set[int]) -> bool:
    """The coordinates of a tensor do not count."""
    if isinstance(operand, Address):
        return can_vary(operand.base, varying)
    if isinstance(operand, Vector):
        return any(can_vary(item, varying) for item in operand.items)
    if isinstance(operand, Special):
        return not operand.name.startswith(_SAME_IN_EACH_CLUSTER)
    return not varying.isdisjoint(register_slots([operand]))


def _is_function_of_registers(instruction: Instruction) -> bool:
    match instruction.opcode.split("."), instruction.operands:
        case ["ld", *_], (_, Address(Symbol(variable))):
            return variable.space == "param"
        case [name, *_], operands:
            return name in _FUNCTIONS and not any(can_vary(each, set()) for each in operands)
    return False
