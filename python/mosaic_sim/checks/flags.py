"""The order that semaphores, atomics and fences give: the ISA's release and acquire patterns."""

from collections import defaultdict
from typing import NamedTuple

from mosaic_sim.checks import opcodes
from mosaic_sim.checks.knowledge import Knowledge, Release, joined
from mosaic_sim.checks.opcodes import Scope
from mosaic_sim.checks.paths import ValuesCompared
from mosaic_sim.checks.signals import Signal, Signals
from mosaic_sim.machine.memory import Accessed, Memory
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ops.semaphores import awaited_value
from mosaic_sim.ptx.types import Array

# The threads that one scope includes, such as those of one block.
_Domain = tuple[Scope, tuple[int, ...] | None]


def _domain(scope: Scope, block: Block) -> _Domain:
    return scope, (block.index, block.cluster.origin, None)[scope]


class _Reading(NamedTuple):
    """A warp's last read of a flag."""

    scope: Scope
    # The flag's total, as far as the warp relies on it.
    total: int
    is_wait: bool


class _Flag:
    """A place in memory that has been written with release semantics."""

    def __init__(self) -> None:
        # What has been added to it since. Any other write counts as 1.
        self.total = 0
        # Whether it is used as a semaphore: only additions raise it.
        self.is_counter = True
        self.signals: dict[_Domain, Signals] = defaultdict(Signals)


# Those of one memory, by their offsets.
Flags = dict[int, _Flag]


class Handovers:
    """Follows the atomic accesses and the fences of one cluster."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge, self._order = knowledge, knowledge.order
        self._device = knowledge.order.cluster.device
        # By warp, and by scope: its last releasing fence that reaches so far.
        self._fences: dict[int, dict[Scope, Release]] = defaultdict(dict)
        # By warp: what it has read and not yet acquired.
        self._seen: dict[int, dict[_Flag, _Reading]] = defaultdict(dict)

    def fence(self, opcode: str, warps: Array) -> None:
        scope = opcodes.scope_of(opcode)
        for warp in warps.tolist():
            if opcodes.acquires(opcode):
                self._acquire(warp, list(self._seen[warp]), scope)
            if opcodes.releases(opcode):
                reached = [each for each in Scope if each <= scope]
                self._fences[warp].update(dict.fromkeys(reached, self._knowledge.release(warp)))

    def access(self, memory: Memory, flags: Flags, access: Accessed) -> None:
        """For an atomic access, once it has been checked."""
        t, opcode = self._device.actor, self._device.instruction.opcode
        # An update is handled at its write, which shows both values.
        if not isinstance(t, Threads) or (opcodes.is_update(opcode) and not access.is_write):
            return
        warps = self._order.warps(t)
        can_release = opcodes.releases(opcode) or not self._fences.keys().isdisjoint(warps.tolist())
        if not flags and not (access.is_write and can_release):
            return
        t.block.cluster.events.emit(ValuesCompared())
        size, rows = access.data.shape[-1], access.rows.reshape(-1)
        before, after = memory.peek(rows, size), access.data.reshape(-1, size)
        users = warps[self._order.owners(len(rows))].tolist()
        places = zip((rows * size).tolist(), users, strict=True)
        for (offset, warp), index in {place: i for i, place in enumerate(places)}.items():
            if access.is_write and can_release and offset not in flags:
                flags[offset] = _Flag()
            if flag := flags.get(offset):
                old, new = (int.from_bytes(v[index].tobytes(), "little") for v in (before, after))
                if not opcode.startswith(("st", "red")):
                    self._read(t, warp, flag, old)
                if access.is_write:
                    self._write(t, warp, flag, new - old)

    def _read(self, t: Threads, warp: int, flag: _Flag, old: int) -> None:
        """A wait on a semaphore relies only on as many signals as it asks for.

        The others have come too in this run, but on a GPU they can be late.
        """
        opcode = self._device.instruction.opcode
        awaited = awaited_value(t) if flag.is_counter else None
        surplus = max(old - awaited, 0) if awaited else 0
        reading = _Reading(opcodes.scope_of(opcode), flag.total - surplus, bool(awaited))
        self._seen[warp][flag] = reading
        if opcodes.acquires(opcode):
            self._acquire(warp, [flag], opcodes.scope_of(opcode))

    def _write(self, t: Threads, warp: int, flag: _Flag, change: int) -> None:
        opcode = self._device.instruction.opcode
        releases = dict(self._fences.get(warp, {}))
        if opcodes.releases(opcode):
            releases = dict.fromkeys(Scope, self._knowledge.release(warp))
        if ".cas" in opcode and change <= 0 and not releases:
            return  # A wait has taken from it, or has tried to.
        flag.is_counter &= ".add" in opcode and change > 0
        amount = max(change, 1)
        for scope, release in releases.items():
            if scope <= opcodes.scope_of(opcode):
                flag.signals[_domain(scope, t.block)].add(Signal(flag.total, amount, release))
        flag.total += amount

    def _acquire(self, warp: int, flags: list[_Flag], scope: Scope) -> None:
        """Each side's scope must include the other."""
        block, gained = self._order.block_of(warp), []
        for flag in flags:
            read_scope, total, is_wait = self._seen[warp][flag]
            reached = (_domain(each, block) for each in Scope if each <= min(scope, read_scope))
            for signals in filter(None, map(flag.signals.get, reached)):
                gained.append(signals.needed_for(total) if is_wait else signals.up_to(total))
            if scope >= read_scope:
                del self._seen[warp][flag]
        if any(map(len, gained)):
            self._knowledge.acquire(warp, joined(gained))
