"""Whether a warpgroup keeps to the rules for the registers of `wgmma`."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable

from mosaic_sim.checks.findings import WgmmaRegisters
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ops.operands import constant
from mosaic_sim.ptx.errors import Site
from mosaic_sim.ptx.syntax import Instruction, Module, Register, register_slots

_MMA = "wgmma.mma_async"
_SHAPE = re.compile(r"m\d+n\d+k\d+")


class _InFlight:
    """A result's registers are views of one array, and remain so when `mov` copies them."""

    def __init__(self) -> None:
        self.has_fenced = False
        # By the array's id: the array, which keeps the id in use, and its wgmma.
        self.results: dict[int, tuple[object, Site]] = {}
        # By shape: the ids of the results since the last wgmma.fence.
        self.unfenced: dict[str, set[int]] = defaultdict(set)
        # The last group has not been committed.
        self.groups: deque[list[int]] = deque([[]])


class RegisterRules:
    def __init__(self, module: Module) -> None:
        self._accumulators = _accumulator_slots(module)

    def watched(self, instruction: Instruction, step: Step) -> Step:
        if instruction.opcode.startswith("wgmma"):
            return _tracked(instruction, step)
        slots = [
            slot for slot in register_slots(instruction.operands[1:]) if slot in self._accumulators
        ]
        if not slots or instruction.opcode.startswith(("mov", "selp")):
            return step

        def run(t: Threads) -> Outcome:
            if t.block.cluster.order and (results := t.warpgroup.unit(_InFlight).results):
                for slot in slots:
                    if result := results.get(id(t.registers[slot].base)):
                        _report_early_read(t, result[1])
            return step(t)

        return run


def _tracked(instruction: Instruction, step: Step) -> Step:
    opcode, operands = instruction.opcode, instruction.operands
    shape = "".join(_SHAPE.findall(opcode))

    def run(t: Threads) -> Outcome:
        if not t.block.cluster.order:
            return step(t)
        state = t.warpgroup.unit(_InFlight)
        if shape and state.unfenced.keys() - {shape}:
            _check_shapes(t, state, shape, register_slots(operands[:1]))
        outcome = step(t)
        if opcode.startswith(_MMA):
            if not state.has_fenced:
                because = "a wgmma.fence must come before the first wgmma of a warpgroup"
                _report(t, WgmmaRegisters("no wgmma.fence comes before this wgmma"), because)
            result = t.registers[next(register_slots(operands))].base
            state.results[id(result)] = result, instruction.site
            state.groups[-1].append(id(result))
            state.unfenced[shape].add(id(result))
        elif opcode.startswith("wgmma.fence"):
            state.has_fenced = True
            state.unfenced.clear()
        elif opcode.startswith("wgmma.commit_group"):
            state.groups.append([])
        else:
            while len(state.groups) > constant(operands[0]) + 1:
                for key in state.groups.popleft():
                    state.results.pop(key, None)
                    for results in state.unfenced.values():
                        results.discard(key)
        return outcome

    return run


def _check_shapes(t: Threads, state: _InFlight, shape: str, slots: Iterable[int]) -> None:
    """`slots` are the accumulator of a wgmma of `shape`, which has yet to execute."""
    inputs = {id(t.registers[slot].base) for slot in slots}
    for other, results in state.unfenced.items():
        if other != shape and (shared := inputs & results):
            message = f"this {shape} wgmma shares its accumulator with an unfinished {other} one"
            notes = [("that wgmma is here", state.results[shared.pop()][1])]
            because = "only wgmmas of the same shape follow each other with no wgmma.fence between"
            _report(t, WgmmaRegisters(message, notes), because)


def _report_early_read(t: Threads, wgmma: Site) -> None:
    message = "this reads an accumulator whose wgmma has not been waited for"
    because = "the registers of a wgmma must not be accessed until wgmma.wait_group returns"
    _report(t, WgmmaRegisters(message, [("the wgmma is here", wgmma)]), because)


def _report(t: Threads, finding: WgmmaRegisters, because: str) -> None:
    assert t.block.device.monitor
    t.block.device.monitor.checks.report(finding, t.site, t.warpgroup.describe(t.mask), because)


def _accumulator_slots(module: Module) -> set[int]:
    """The registers that a wgmma writes, and their copies."""
    unvisited: list[int] = []
    copies = defaultdict(list)
    for instruction in module.instructions:
        match instruction.opcode, instruction.operands:
            case opcode, (Register(target), Register(source)) if opcode.startswith("mov"):
                copies[source].append(target)
            case opcode, operands if opcode.startswith(_MMA):
                unvisited += register_slots(operands[:1])
    found = set()
    while unvisited:
        found.add(slot := unvisited.pop())
        unvisited += copies.pop(slot, ())
    return found
