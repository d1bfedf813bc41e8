"""What the checks need to know of where the values in registers go."""

import functools
from collections import defaultdict

from mosaic_sim.ptx.syntax import Module, Register, register_slots

_LOADS = ("ld.", "ldmatrix")


class Dataflow:
    def __init__(self, module: Module) -> None:
        self.module = module

    @functools.cached_property
    def dead_loads(self) -> set[int]:
        """The pcs of the loads from shared memory whose values nothing uses, which are no access.

        Pallas leaves one before each store, as it lowers a swap.
        """
        return {
            pc
            for pc, (opcode, operands, *_) in enumerate(self.module.instructions)
            if opcode.startswith(_LOADS)
            and ".shared" in opcode
            and self._used.isdisjoint(register_slots(operands[:1]))
        }

    @functools.cached_property
    def accumulators(self) -> set[int]:
        """The registers that a wgmma writes, and their copies."""
        written: list[int] = []
        copies = defaultdict(list)
        for instruction in self.module.instructions:
            match instruction.opcode, instruction.operands:
                case opcode, (Register(target), Register(source)) if opcode.startswith("mov"):
                    copies[source].append(target)
                case opcode, operands if opcode.startswith("wgmma.mma_async"):
                    written += register_slots(operands[:1])
        return _reachable(written, copies)

    @functools.cached_property
    def _used(self) -> set[int]:
        """A `mov` uses its source only if its result is used."""
        read: list[int] = []
        sources: dict[int, list[int]] = defaultdict(list)
        for opcode, operands, *_ in self.module.instructions:
            if opcode.startswith("mov"):
                for target in register_slots(operands[:1]):
                    sources[target] += register_slots(operands[1:])
            else:
                read += register_slots(operands[1:] if opcode.startswith(_LOADS) else operands)
        return _reachable(read, sources)


def _reachable(unvisited: list[int], edges: dict[int, list[int]]) -> set[int]:
    """It uses up its arguments."""
    found = set()
    while unvisited:
        found.add(slot := unvisited.pop())
        unvisited += edges.pop(slot, ())
    return found
