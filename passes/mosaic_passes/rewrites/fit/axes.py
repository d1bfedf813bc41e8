"""An axis: the dimensions of values and buffers that can only be padded together."""

import dataclasses
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from jaxlib.mlir import ir

from mosaic_passes.rewrites.common.emit import Index

_Key = TypeVar("_Key", bound=Hashable)
_Position = TypeVar("_Position", int, Index)


class Partition(Generic[_Key]):
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[_Key, _Key] = {}

    def find(self, key: _Key) -> _Key:
        while (parent := self._parents.setdefault(key, key)) != key:
            self._parents[key], key = self._parents[parent], parent
        return key

    def join(self, first: _Key, *others: _Key) -> None:
        for other in others:
            self._parents[self.find(other)] = self.find(first)


@dataclasses.dataclass(eq=False)
class Axis:
    size: int
    # Why it must stay as it is.
    blocker: str | None = None
    # Why its padding can only come at the end.
    in_order_because: str | None = None
    # For rows of TMEM: only with 128 of them can JAX slice the columns.
    has_column_slices: bool = False
    # The ops to blame for those limits, which would lift them by going to the boundary.
    obstacles: set[ir.Operation] = dataclasses.field(default_factory=set)

    def block(self, why: str, *obstacles: ir.Operation) -> None:
        self.blocker = self.blocker or why
        self.obstacles.update(obstacles)

    def keep_in_order(self, why: str, *obstacles: ir.Operation) -> None:
        self.in_order_because = self.in_order_because or why
        self.obstacles.update(obstacles)

    def absorb(self, other: "Axis") -> None:
        self.blocker = self.blocker or other.blocker
        self.in_order_because = self.in_order_because or other.in_order_because
        self.has_column_slices |= other.has_column_slices
        self.obstacles |= other.obstacles


class Padding(NamedTuple):
    """Where the elements of an axis lie once it is padded.

    Padding comes at the end, except in the N of a collective MMA. Each instruction takes half of
    its columns from either block, and each block pads its own half of the RHS:

        | block 0 | pad | block 1 | pad |    or, for two instructions,    | 0 | 1 | 0 | 1 |
    """

    size: int
    padded: int
    # The columns of one collective instruction, or 0.
    interleave: int = 0

    @property
    def changes(self) -> bool:
        return self.padded != self.size or bool(self.interleave)

    @property
    def limit(self) -> int:
        """A position holds an element if its `rank` is below this."""
        return self.size // 2 if self.interleave else self.size

    def rank(self, position: _Position) -> _Position:
        if not self.interleave:
            return position
        half = self.interleave // 2
        return position // self.interleave * half + position % half

    def element(self, position: _Position) -> _Position:
        """Which of the author's elements is at `position`."""
        if not self.interleave:
            return position
        block = position % self.interleave // (self.interleave // 2)
        return block * self.limit + self.rank(position)
