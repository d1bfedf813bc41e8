"""Loads whose values nothing uses. Pallas leaves one before each store, as it lowers a swap."""

import functools
from collections import defaultdict

from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ptx.syntax import Instruction, Module, register_slots

_LOADS = ("ld.", "ldmatrix")


class DeadLoads:
    def __init__(self, module: Module) -> None:
        self._module = module

    def unwatched(self, instruction: Instruction, step: Step) -> Step:
        """Keeps a dead load from the checks on shared memory."""
        is_load = instruction.opcode.startswith(_LOADS) and ".shared" in instruction.opcode
        if not is_load or self._used.intersection(register_slots(instruction.operands[:1])):
            return step

        def run(t: Threads) -> Outcome:
            t.block.device.is_discarding = True
            outcome = step(t)
            t.block.device.is_discarding = False
            return outcome

        return run

    @functools.cached_property
    def _used(self) -> set[int]:
        """A `mov` uses its source only if its result is used."""
        unvisited: list[int] = []
        sources: dict[int, list[int]] = defaultdict(list)
        for opcode, operands, *_ in self._module.instructions:
            if opcode.startswith("mov"):
                for target in register_slots(operands[:1]):
                    sources[target] += register_slots(operands[1:])
            else:
                unvisited += register_slots(operands[1:] if opcode.startswith(_LOADS) else operands)
        used = set()
        while unvisited:
            used.add(slot := unvisited.pop())
            unvisited += sources.pop(slot, ())
        return used
