"""The named barriers of a block, and the barrier of a cluster."""

from typing import NamedTuple

from mosaic_sim.machine.events import Events
from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Block, Cluster, Warpgroup
from mosaic_sim.ptx.errors import UndefinedBehavior


class RoundStarted(NamedTuple):
    round: "Round"


class RoundJoined(NamedTuple):
    warpgroup: Warpgroup
    warps: tuple[int, ...]


class RoundAwaited(NamedTuple):
    """The round may be over already."""

    warpgroup: Warpgroup
    warps: tuple[int, ...]


class RoundEnded(NamedTuple):
    pass


class Round:
    """One use of a barrier. Without a thread count, it waits for all that have not exited."""

    def __init__(self, name: str, threads: int | None, members: list[Warpgroup]) -> None:
        self.name, self.threads, self._members = name, threads, members
        self._arrived: list[tuple[Warpgroup, int]] = []
        self._is_over = False
        # For `bar.red`: the predicates of all that have arrived.
        self.votes: list[bool] = []
        self.events = Events()
        # The warps of the executing instruction, which join in one event.
        self._newcomers: list[int] = []

    def arrive(self, warpgroup: Warpgroup, warp: int) -> None:
        self._arrived.append((warpgroup, warp))
        self._newcomers.append(warp)

    def announce(self) -> None:
        """Must follow an instruction's arrivals."""
        if self.events and self._newcomers:
            self.events.emit(RoundJoined(self._arrived[-1][0], tuple(self._newcomers)))
        self._newcomers.clear()

    def is_over(self) -> bool:
        """Is asked again and again, since a warp may exit instead of arriving."""
        if not self._is_over and self._missing_warps() <= 0:
            self._is_over = True
            if self.events:
                self.announce()
                self.events.emit(RoundEnded())
        return self._is_over

    def describe_wait(self) -> str:
        return f"waiting at {self.name}, which lacks {self._missing_warps() * WARP} threads"

    def _missing_warps(self) -> int:
        if self.threads is not None:
            return self.threads // WARP - len(self._arrived)
        present = sum([warp in group.live.warps for group, warp in self._arrived])
        return sum([len(group.live.warps) for group in self._members]) - present


class _LastRounds(dict[str, Round]):
    """By the name of their barrier."""


def current_round(owner: Block | Cluster, name: str, threads: int | None = None) -> Round:
    rounds = owner.unit(_LastRounds)
    round_ = rounds.get(name)
    if round_ is None or round_.is_over():
        round_ = rounds[name] = Round(name, threads, owner.warpgroups)
        if events := owner.warpgroups[0].block.cluster.events:
            events.emit(RoundStarted(round_))
    elif None not in (threads, round_.threads) and threads != round_.threads:
        raise UndefinedBehavior(
            f"one barrier is used with both {round_.threads} and {threads} threads at once"
        )
    return round_
