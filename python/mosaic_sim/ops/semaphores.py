"""Recognizes a wait on a semaphore, for which PTX has no instruction of its own."""

from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.operands import reader
from mosaic_sim.ptx.syntax import Module, Operand, register_slots

_WORDS = ("b32", "u32", "s32")
# By a comparison of a semaphore with a bound: how far past the bound its outcome changes.
_PAST_BOUND = {"lt": 0, "ge": 0, "le": 1, "gt": 1}


def awaited_value(t: Threads) -> int | None:
    """How many signals `t` asks for with the load or the `cas` that it is executing, if any.

    A wait either swaps the semaphore for a lower value, or loads it only to test that it is high
    enough. Of several threads, the one that asks for most counts.
    """
    module = t.block.device.module
    opcode, operands, *_ = module.instructions[t.pc]
    name, *modifiers = opcode.split(".")
    if modifiers[-1] not in _WORDS:
        return None
    if name == "atom" and "cas" in modifiers:
        expected, new = (reader(item, "u32")(t).astype(int) for item in operands[2:4])
        awaited = int((expected - new)[t.mask.lanes].max())
    elif name == "ld":
        awaited = _bound_of_test(t, module, operands[0])
    else:
        return None
    return awaited if awaited > 0 else None


def _bound_of_test(t: Threads, module: Module, loaded: Operand) -> int:
    """Zero, unless a test in the next instruction is all that happens to the value."""
    opcode, operands, *_ = module.instructions[t.pc + 1]
    if not opcode.startswith("setp.") or loaded not in operands[1:3]:
        return 0
    _, comparison, *_, type_ = opcode.split(".")
    if type_ not in _WORDS or any(module.mentions[s] > 2 for s in register_slots([loaded])):
        return 0
    is_first = operands[1] == loaded
    bound = int(reader(operands[1 + is_first], type_)(t)[t.mask.lanes].max())
    if comparison in _PAST_BOUND:
        return bound + (_PAST_BOUND[comparison] == is_first)
    # LLVM turns "less than 1" into "equal to 0".
    return int(comparison in ("eq", "ne") and bound == 0)
