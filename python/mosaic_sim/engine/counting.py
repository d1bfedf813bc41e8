"""Counts the instructions that a run executes."""

import collections
import dataclasses

from mosaic_sim.engine.execution import Executed, Issued, Reached
from mosaic_sim.machine.state import Device


@dataclasses.dataclass(frozen=True)
class InstructionCounts:
    """By opcode with its modifiers, once for each warp."""

    issued: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Only where a thread of the warp passed the guard.
    executed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def listen(self, device: Device) -> None:
        device.events.listen(Reached, self._count)

    def _count(self, reached: Reached) -> None:
        opcode, events = reached.instruction.opcode, reached.events
        events.listen(Issued, lambda e: self.issued.update({opcode: len(e.mask.warps)}))
        events.listen(Executed, lambda e: self.executed.update({opcode: len(e.mask.warps)}))
