"""Tells whether the checks would find in one run of a cluster what they have found in another.

They would if the same threads execute the same instructions, on the same places of shared and
tensor memory and on the same barriers. Keeping a hash of all that is much cheaper than checking.
"""

import functools
from typing import Any, NamedTuple

from mosaic_sim.checks import variation
from mosaic_sim.checks.empty_loads import is_empty
from mosaic_sim.engine.execution import Executed, Reached
from mosaic_sim.machine import tensor_memory
from mosaic_sim.machine.barrier import RoundJoined, RoundStarted
from mosaic_sim.machine.mbarrier import MBarrierInitialized, PhaseAwaited, PhaseEnded, Signalled
from mosaic_sim.machine.memory import Accessed
from mosaic_sim.machine.state import ClusterStarted, Device, TensorMemoryUsed
from mosaic_sim.ops.copies.tensor import TensorLoadIssued
from mosaic_sim.ops.operands import items_of
from mosaic_sim.ptx.syntax import Label, Module

_WITH_RESULTS = ("mbarrier.arrive", "mbarrier.try_wait", "mbarrier.test_wait")


class ValuesCompared(NamedTuple):
    """A check has judged by the values in memory, so its verdict holds for this run alone."""


class Path:
    """A listener. The scheduler is deterministic, so it notes only what values can decide."""

    def __init__(self, module: Module) -> None:
        self._hash, self._depends_on_values = 0, False
        self._varying, self._landings = variation.varying_registers(module), _landings(module)
        self._do_mbarriers_vary = any(
            variation.can_vary(operand, self._varying)
            for each in module.instructions
            if "mbarrier" in each.opcode
            for operand in each.operands[each.opcode.startswith(_WITH_RESULTS) :]
        )

    def take(self) -> int | None:
        """That of the clusters that have run since the last call. None is like no other."""
        path = None if self._depends_on_values else self._hash
        self._hash, self._depends_on_values = 0, False
        return path

    def listen(self, device: Device) -> None:
        self._device = device
        device.events.listen(Reached, self._reached)
        device.events.listen(ClusterStarted, self._cluster_started)

    def _note(self, *facts: object) -> None:
        self._hash = hash((self._hash, facts))

    def _reached(self, reached: Reached) -> None:
        guard, pc = reached.instruction.guard, self._device.actor.pc
        if pc in self._landings or (guard and variation.can_vary(guard, self._varying)):
            reached.events.listen(Executed, self._executed)

    def _executed(self, executed: Executed) -> None:
        t, mask = executed
        self._hash = hash((self._hash, t.pc, mask.digest, t.block.rank, t.warpgroup.index))

    def _cluster_started(self, started: ClusterStarted) -> None:
        events = started.cluster.events
        for block in started.cluster.blocks:
            block.shared.events.listen(Accessed, functools.partial(self._accessed, block.rank))
        events.listen(TensorMemoryUsed, self._follow_tensor_memory)
        events.listen(tensor_memory.MmaRunning, self._note)
        if self._do_mbarriers_vary:
            events.listen(MBarrierInitialized, self._follow_mbarrier)
        events.listen(RoundStarted, self._follow_round)
        events.listen(TensorLoadIssued, self._loaded)
        events.listen(ValuesCompared, self._values_compared)

    def _accessed(self, rank: int, access: Accessed) -> None:
        threads = self._device.selection
        rows, size = access.rows.tobytes(), access.data.shape[-1]
        self._note(rank, self._device.actor.pc, rows, size, _plain(threads))

    def _follow_tensor_memory(self, used: TensorMemoryUsed) -> None:
        events, note = used.memory.events, functools.partial(self._note, used.block.rank)
        for kind in (tensor_memory.Allocated, tensor_memory.Freed):
            events.listen(kind, lambda change: note(_plain(change[0])))
        events.listen(tensor_memory.CellsAccessed, lambda access: note(_plain(access.cells)))
        events.listen(
            tensor_memory.ColumnsAccessed,
            lambda access: note(_plain(access.lanes), _plain(access.columns), access.is_write),
        )

    def _follow_mbarrier(self, initialized: MBarrierInitialized) -> None:
        barrier = initialized.barrier
        note = functools.partial(self._note, barrier.block.rank, barrier.offset)
        note()
        barrier.events.listen(Signalled, note)
        barrier.events.listen(PhaseEnded, note)
        barrier.events.listen(PhaseAwaited, lambda wait: note(wait.mask.digest, wait.blocks))

    def _follow_round(self, started: RoundStarted) -> None:
        name, threads = started.round.name, started.round.threads
        started.round.events.listen(RoundJoined, lambda new: self._note(name, threads, new.warps))

    def _loaded(self, load: TensorLoadIssued) -> None:
        self._note(is_empty(load), load.box.memory.name)

    def _values_compared(self, _: ValuesCompared) -> None:
        self._depends_on_values = True


def _landings(module: Module) -> set[int]:
    """The pcs to which a jump table or a pointer to a function may lead."""
    tables = (i.operands[1] for i in module.instructions if i.opcode.startswith("brx"))
    targets = {item.target for t in tables for item in items_of(t) if isinstance(item, Label)}
    return targets | {each.start for each in module.functions if each.start is not None}


def _plain(index: Any) -> object:
    """A slice, an array or None, in a form that has a hash."""
    if isinstance(index, slice):
        return index.start, index.stop, index.step
    return index if index is None else index.tobytes()
