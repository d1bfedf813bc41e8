"""Whether a warpgroup keeps to the rules for the registers of `wgmma`.

LLVM takes arithmetic on an accumulator to be pure, and may move it above the wait. ptxas then waits
before it, or folds it away. So an early read counts only if its value takes effect before the wait.
"""

import functools
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable

from mosaic_sim.checks.dataflow import Dataflow, sources_and_targets
from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.engine.execution import Executed, Executing, Reached
from mosaic_sim.machine.state import Device, Threads
from mosaic_sim.ops.mma.wgmma import Postponed
from mosaic_sim.ops.operands import constant
from mosaic_sim.ptx.errors import Site
from mosaic_sim.ptx.syntax import Instruction, register_slots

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

    def commits_since(self, result: int) -> int:
        return next(n for n, group in enumerate(reversed(self.groups)) if result in group)


def listen(checks: Checks, flow: Dataflow, device: Device) -> None:
    def follow(reached: Reached) -> None:
        instruction, events = reached
        opcode, operands = instruction.opcode, instruction.operands
        if opcode.startswith("wgmma.mma_async"):
            shape, slots = "".join(_SHAPE.findall(opcode)), [*register_slots(operands[:1])]
            events.listen(Executing, functools.partial(_check_shapes, checks, shape, slots))
            events.listen(Executed, functools.partial(_start, checks, shape, slots[0]))
        elif opcode.startswith("wgmma"):
            events.listen(Executed, functools.partial(_order, instruction))
        elif not opcode.startswith(("mov", "selp")) and (
            slots := [slot for slot in register_slots(operands[1:]) if slot in flow.accumulators]
        ):
            is_early = functools.cache(functools.partial(_acts_before_wait, flow, instruction))
            events.listen(Executing, functools.partial(_check_reads, checks, slots, is_early))

    if flow.accumulators:
        device.events.listen(Reached, follow)


def _start(checks: Checks, shape: str, slot: int, wgmma: Executed) -> None:
    t, state = wgmma.t, wgmma.t.warpgroup.unit(_InFlight)
    if not state.has_fenced:
        because = "a wgmma.fence must come before the first wgmma of a warpgroup"
        _report(checks, t, "no wgmma.fence comes before this wgmma", because)
    if t.warpgroup.unit(Postponed):  # The last wgmma of the chain stands for this one.
        return
    result = t.registers[slot].base
    state.results[id(result)] = result, t.site
    state.groups[-1].append(id(result))
    state.unfenced[shape].add(id(result))


def _order(instruction: Instruction, executed: Executed) -> None:
    state = executed.t.warpgroup.unit(_InFlight)
    if instruction.opcode.startswith("wgmma.fence"):
        state.has_fenced = True
        state.unfenced.clear()
    elif instruction.opcode.startswith("wgmma.commit_group"):
        state.groups.append([])
    else:
        while len(state.groups) > constant(instruction.operands[0]) + 1:
            for key in state.groups.popleft():
                state.results.pop(key, None)
                for results in state.unfenced.values():
                    results.discard(key)


def _check_shapes(checks: Checks, shape: str, accumulator: list[int], wgmma: Executing) -> None:
    t, state = wgmma.t, wgmma.t.warpgroup.unit(_InFlight)
    for other, results in state.unfenced.items():
        if other != shape and (shared := {id(t.registers[i].base) for i in accumulator} & results):
            message = f"this {shape} wgmma shares its accumulator with an unfinished {other} one"
            note = "that wgmma is here", state.results[shared.pop()][1]
            because = "only wgmmas of the same shape follow each other with no wgmma.fence between"
            _report(checks, t, message, because, note)


def _check_reads(
    checks: Checks, slots: list[int], is_early: Callable[[int], bool], reader: Executing
) -> None:
    t, state = reader.t, reader.t.warpgroup.unit(_InFlight)
    for slot in slots if state.results else ():
        result = state.results.get(key := id(t.registers[slot].base))
        if result and is_early(state.commits_since(key)):
            message = "this reads an accumulator whose wgmma has not been waited for"
            because = "the registers of a wgmma must not be accessed until wgmma.wait_group returns"
            _report(checks, t, message, because, ("the wgmma is here", result[1]))


def _acts_before_wait(flow: Dataflow, read: Instruction, commits: int) -> bool:
    """In the order of the text. `commits` have come between the wgmma and `read`."""
    following = itertools.dropwhile(lambda each: each is not read, flow.module.instructions)
    derived: set[int] = set()
    for each in following:
        commits += each.opcode.startswith("wgmma.commit_group")
        if each.opcode.startswith("wgmma.wait_group") and constant(each.operands[0]) < commits:
            break
        sources, targets = sources_and_targets(each)
        sources += register_slots([each.guard] if each.guard else [])
        if each is read or not derived.isdisjoint(sources):
            if not targets or each.opcode.startswith("atom"):
                return True
            derived.update(targets)
        elif not each.guard:
            derived.difference_update(targets)
    return False


def _report(
    checks: Checks, t: Threads, message: str, because: str, *notes: tuple[str, Site]
) -> None:
    finding = Finding("wgmma-registers", message, notes)
    checks.report(finding, t.site, t.warpgroup.describe(t.mask), because)
