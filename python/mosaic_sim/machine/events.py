"""How the parts of the machine tell whoever listens what happens to them.

An event is a `NamedTuple`, defined beside the part that emits it. A part that appears during a run
is announced by the one that holds it, so a listener starts from the `Device` and follows:

    Device         ClusterStarted, Reached, Multiplied, Printed
    instruction    Issued, Executing, Executed
    Cluster        OperationStarted, MmaRunning, RoundStarted, MBarrierInitialized,
                   TensorLoadIssued, TensorMemoryUsed, ClusterFinished
    Memory         Accessed
    TensorMemory   Allocated, Freed, CellsAccessed, ColumnsAccessed
    Round          RoundJoined, RoundAwaited, RoundEnded
    MBarrier       Signalled, PhaseAwaited, PhaseEnded

An event says what happens. `Device.actor` says who does it, and at which instruction.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Event = TypeVar("_Event")


class Events(dict[type, list[Callable[[Any], object]]]):
    """One part's handlers. It is false while it has none, so a hot path need build no event."""

    def listen(self, kind: type[_Event], handler: Callable[[_Event], object]) -> None:
        self.setdefault(kind, []).append(handler)

    def emit(self, event: object) -> None:
        """Calls the handlers in the order in which they began to listen."""
        for handler in self.get(type(event), ()):
            handler(event)
