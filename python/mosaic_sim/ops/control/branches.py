"""Branches, and the instructions that only steer the hardware's scheduling."""

from mosaic_sim.machine.masks import WARP, by_value
from mosaic_sim.machine.state import EXIT, Move, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction, without_effect
from mosaic_sim.ops.operands import reader
from mosaic_sim.ptx.errors import Trap
from mosaic_sim.ptx.syntax import Label


@instruction("bra")
def _branch(op: Op) -> Step:
    op.ignore("uni")
    [label] = op.operands
    if not isinstance(label, Label):
        raise op.unsupported("its target is no label")
    return lambda t: label.target


@instruction("exit")
def _exit(op: Op) -> Step:
    return lambda t: EXIT


@instruction("ret")
def _return(op: Op) -> Step:
    op.ignore("uni")
    if not (register := op.instruction.function.return_address):
        return _exit(op)
    return_address = reader(register, "u32")
    return lambda t: [Move(mask, pc) for pc, mask in by_value(t.mask, return_address(t))]


@instruction("trap", "brkpt")
def _trap(op: Op) -> Step:
    def step(t: Threads) -> None:
        raise Trap(f"the kernel executed {op.name}")

    return step


without_effect("setmaxnreg", ignores=("inc", "dec", "sync", "aligned", "u32"), converges=WARP)
without_effect("nanosleep", "pmevent", ignores=("u32", "mask"))
without_effect("griddepcontrol", ignores=("wait", "launch_dependents"))
