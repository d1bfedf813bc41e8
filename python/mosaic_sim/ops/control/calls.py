"""`call`, to a function of the module or to the device's run time."""

import functools
import re
import struct
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.masks import WARPGROUP, mask_from_bits
from mosaic_sim.machine.state import Move, Outcome, Printed, Threads
from mosaic_sim.ops.decoding import Op, Step, for_each_thread, instruction
from mosaic_sim.ops.operands import items_of, writer
from mosaic_sim.ptx.errors import Trap, Unsupported
from mosaic_sim.ptx.syntax import Function, Operand, Symbol, Variable

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?([a-zA-Z%])")


@instruction("call")
def _call(op: Op) -> Step:
    """Each function has one frame in a thread's local memory, so none can be recursive."""
    op.ignore("uni")
    callee = next((item for item in op.operands if isinstance(item, Function)), None)
    if callee is None:
        raise op.unsupported("the call is indirect")
    at = op.operands.index(callee)
    results, arguments = _variables(op, op.operands[:at]), _variables(op, op.operands[at + 1 :])
    if callee.name in _RUN_TIME and callee.start is None:
        return for_each_thread(functools.partial(_call_run_time, _RUN_TIME[callee.name], arguments))
    if callee.start is None or callee.return_address is None:
        raise op.unsupported(f"{callee.name} is not defined in the module")
    if _reaches(op, callee, op.instruction.function, set()):
        raise op.unsupported(f"{callee.name} is recursive")
    write_return_address = writer(callee.return_address, "u32")
    inward = list(zip(arguments, callee.parameters, strict=True))
    outward = list(zip(callee.results, results, strict=False))

    def step(t: Threads) -> Outcome:
        """Threads come by twice: `ret` sends them back here, to fetch the results."""
        inside = t.warpgroup.unit(_Callers)
        returning = t.mask.bits & inside.get(t.pc, 0)
        inside[t.pc] = inside.get(t.pc, 0) ^ t.mask.bits
        _copy(t, returning, outward)
        if not (entering := t.mask.bits ^ returning):
            return None
        _copy(t, entering, inward)
        write_return_address(t, np.full(WARPGROUP, t.pc, np.uint32))
        return [Move(mask_from_bits(entering), callee.start)]

    return step


class _Callers(dict[int, int]):
    """By the pc of a call: the threads that have not come back from it."""


def _variables(op: Op, lists: tuple[Operand, ...]) -> list[Variable]:
    items = [item for operand in lists for item in items_of(operand)]
    if not all(isinstance(item, Symbol) for item in items):
        raise op.unsupported("an argument is no .param variable")
    return [item.variable for item in items if isinstance(item, Symbol)]


def _reaches(op: Op, start: Function, goal: Function, seen: set[Function]) -> bool:
    seen.add(start)
    callees = {
        operand
        for inner in op.module.instructions
        if inner.function is start
        for operand in inner.operands
        if isinstance(operand, Function)
    }
    return start is goal or any(_reaches(op, callee, goal, seen) for callee in callees - seen)


def _copy(t: Threads, threads: int, pairs: list[tuple[Variable, Variable]]) -> None:
    frames = mask_from_bits(threads).lanes[:, None] * t.warpgroup.local_stride
    for source, destination in pairs:
        offsets = frames + np.arange(min(source.size, destination.size))
        data = t.warpgroup.local.gather(offsets + source.offset, 1)
        t.warpgroup.local.scatter(offsets + destination.offset, data)


class _Thread:
    """What one thread sees at generic addresses."""

    def __init__(self, t: Threads, lane: int) -> None:
        self._t, self.frame = t, lane * t.warpgroup.local_stride
        self.events = t.block.device.events

    def read(self, address: int, size: int, space: str = "generic") -> bytes:
        memory, offset = spaces.locate(self._t, space, address)
        frame = self.frame if memory is self._t.warpgroup.local else 0
        return memory.read(frame + offset, size).tobytes()

    def string(self, address: int) -> str:
        text = bytearray()
        while (byte := self.read(address + len(text), 1)) != b"\0":
            text += byte
        return text.decode(errors="replace")


def _call_run_time(
    function: Callable[..., None], arguments: list[Variable], t: Threads, lane: int
) -> None:
    thread = _Thread(t, lane)
    values = (thread.read(argument.offset, argument.size, "local") for argument in arguments)
    function(thread, *(int.from_bytes(value, "little") for value in values))


def _print(thread: _Thread, template: int, arguments: int) -> None:
    def take(code: str) -> int | float:
        nonlocal arguments
        size = struct.calcsize(code)
        arguments = -(-arguments // size) * size + size
        return struct.unpack(code, thread.read(arguments - size, size))[0]

    def converted(conversion: re.Match[str]) -> str:
        flags, length, kind = conversion.groups()
        if kind == "%":
            return "%"
        if kind == "s":
            return f"%{flags}s" % thread.string(int(take("<Q")))
        if kind == "p":
            return hex(int(take("<Q")))
        if kind in "eEfFgG":
            return f"%{flags}{kind}" % take("<d")
        if kind not in "cdiouxX":
            raise Unsupported(f"the simulator does not model {conversion[0]} in printf")
        code = "<q" if length in ("l", "ll", "z") else "<i"
        return f"%{flags}{kind}" % take(code if kind in "di" else code.upper())

    if Printed in thread.events:
        thread.events.emit(Printed(_CONVERSION.sub(converted, thread.string(template))))


def _fail_assertion(thread: _Thread, message: int, *_where: int) -> None:
    raise Trap(f"an assertion in the kernel failed: {thread.string(message)}")


_RUN_TIME: dict[str, Callable[..., None]] = {"vprintf": _print, "__assertfail": _fail_assertion}
