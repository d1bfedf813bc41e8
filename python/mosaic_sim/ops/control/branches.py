"""Branches, and the instructions that only steer the hardware's scheduling."""

from mosaic_sim.machine.masks import WARP, mask_of
from mosaic_sim.machine.state import EXIT, Move, Outcome, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction, nothing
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

    def step(t: Threads) -> Outcome:
        targets = return_address(t)
        distinct = sorted(set(targets[t.mask.lanes].tolist()))
        return [Move(mask_of(t.mask.array & (targets == pc)), pc) for pc in distinct]

    return step


@instruction("trap", "brkpt")
def _trap(op: Op) -> Step:
    def step(t: Threads) -> None:
        raise Trap(f"the kernel executed {op.name}")

    return step


@instruction("setmaxnreg", converges=WARP)
def _set_register_count(op: Op) -> Step:
    op.ignore("inc", "dec", "sync", "aligned", "u32")
    return nothing


@instruction("nanosleep", "griddepcontrol", "pmevent")
def _hint(op: Op) -> Step:
    op.ignore("u32", "wait", "launch_dependents", "mask")
    return nothing
