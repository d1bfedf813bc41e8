"""What the checks need to know of where the values in registers go."""

import functools
from collections import defaultdict

from mosaic_sim.checks.opcodes import is_async_store, is_atomic
from mosaic_sim.ptx.syntax import Instruction, Label, Module, Register, Vector, register_slots

_LOADS = ("ld.", "ldmatrix")
# One mbarrier.init can make several: in a loop, or one for each thread.
_BARRIERS_OF_LOOPS, _SPARE_BARRIERS = 512, 32
_BRANCHES = ("bra", "brx", "call", "ret", "exit")
# These read their first operand, though it is no address.
_READS_FIRST = ("bar", "brx", "call", "nanosleep", "tcgen05.dealloc", "wgmma")


class Dataflow:
    def __init__(self, module: Module) -> None:
        self.module = module

    @functools.cached_property
    def dead_loads(self) -> set[int]:
        """The pcs of the loads whose values nothing uses, which are no access.

        Pallas leaves one before each store, as it lowers a swap.
        """
        return {
            pc
            for pc, (opcode, operands, *_) in enumerate(self.module.instructions)
            if opcode.startswith(_LOADS)
            and (".shared" in opcode or not is_atomic(opcode))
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
        return reachable(written, copies)

    @functools.cached_property
    def has_async_stores(self) -> bool:
        return any(is_async_store(i.opcode) for i in self.module.instructions)

    @functools.cached_property
    def has_thread_copies(self) -> bool:
        return any(i.opcode.startswith("cp.async.c") for i in self.module.instructions)

    @functools.cached_property
    def most_barriers(self) -> int:
        """How many mbarriers a block is taken to have at most."""
        instructions = self.module.instructions
        inits = [pc for pc, i in enumerate(instructions) if i.opcode.startswith("mbarrier.init")]
        loops = [
            range(operands[0].target, pc)
            for pc, (opcode, operands, *_) in enumerate(instructions)
            if opcode.startswith("bra") and isinstance(operands[0], Label)
        ]
        is_repeated = any(pc in loop for loop in filter(None, loops) for pc in inits)
        return len(inits) + (_BARRIERS_OF_LOOPS if is_repeated else _SPARE_BARRIERS)

    @functools.cached_property
    def certain_uses(self) -> dict[int, int]:
        """By the pc of a tcgen05.ld: that of its first use, if no branch lies between them."""
        uses: dict[int, int] = {}
        # By register: the pcs of the loads whose values it holds.
        held: dict[int, set[int]] = {}
        for pc, instruction in enumerate(self.module.instructions):
            is_load = instruction.opcode.startswith("tcgen05.ld")
            if instruction.opcode.startswith(_BRANCHES):
                held.clear()
            elif held or is_load:
                sources, targets = sources_and_targets(instruction)
                loads = {load for slot in sources for load in held.get(slot, ())}
                if not instruction.opcode.startswith("mov"):
                    uses.update(dict.fromkeys(loads - uses.keys(), pc))
                    loads = {pc} if is_load else set()
                held.update(dict.fromkeys(targets, loads))
        return uses

    def is_droppable_load(self, instruction: Instruction) -> bool:
        return id(instruction) in self._droppable_loads

    @functools.cached_property
    def droppable_registers(self) -> set[int]:
        """Those that can hold the value of a tcgen05.ld with no certain use."""
        loaded = [s for i in self._droppable_loads.values() for s in register_slots(i.operands[:1])]
        copies: dict[int, list[int]] = defaultdict(list)
        for instruction in self.module.instructions if loaded else ():
            if instruction.opcode.startswith("mov"):
                sources, targets = sources_and_targets(instruction)
                for source in sources:
                    copies[source] += targets
        return reachable(loaded, copies)

    @functools.cached_property
    def _droppable_loads(self) -> dict[int, Instruction]:
        return {
            id(instruction): instruction
            for pc, instruction in enumerate(self.module.instructions)
            if instruction.opcode.startswith("tcgen05.ld") and pc not in self.certain_uses
        }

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
        return reachable(read, sources)


def sources_and_targets(instruction: Instruction) -> tuple[list[int], list[int]]:
    """The registers that it reads, and those that it replaces."""
    opcode, operands, *_ = instruction
    writes_first = bool(operands) and isinstance(operands[0], Register | Vector)
    count = int(writes_first and not opcode.startswith(_READS_FIRST))
    return [*register_slots(operands[count:])], [*register_slots(operands[:count])]


def reachable(unvisited: list[int], edges: dict[int, list[int]]) -> set[int]:
    """It uses up its arguments."""
    found = set()
    while unvisited:
        found.add(slot := unvisited.pop())
        unvisited += edges.pop(slot, ())
    return found
