"""What every rewrite consists of."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import LOOPS, enclosing
from mosaic_passes.rules.layout.wording import pallas_name
from mosaic_passes.rules.rule import Rule

# Fewer are taken one at a time, so that each is chosen in view of the memory that is left, and is
# offered to the earlier rewrites first.
LEAST_PEERS = 4


class Declined(Exception):
    """Why a rewrite would be unsound, or would not fit. Raised only before the IR changes."""

    def __init__(self, reason: str, obstacles: Iterable[ir.Operation] = ()) -> None:
        """`obstacles` are the ops that stand in the way only while their values are padded."""
        super().__init__(reason)
        self.obstacles = frozenset(obstacles)


@dataclasses.dataclass(frozen=True)
class Cost:
    smem_bytes: int = 0
    tmem_columns: int = 0
    # Of the tensor cores' work.
    padding_share: float = 0


class Slow(NamedTuple):
    """A slow way that a rewrite has taken, and the edit to the source that avoids it."""

    message: str
    help: str


def slow_in_loop(ops: Iterable[ir.Operation], what: str, avoided_by: str) -> Slow | None:
    """Outside a loop, a slow way is worth no warning."""
    is_in_loop = any(enclosing(op, *LOOPS) for op in ops)
    return Slow(f"{what}, in every step of a loop", avoided_by) if is_in_loop else None


@dataclasses.dataclass(frozen=True)
class Outcome:
    # Empty for work that an earlier remark has announced.
    description: str
    cost: Cost = dataclasses.field(default_factory=Cost)
    # What became of other ops, if each gets a remark of its own.
    others: tuple[tuple[Position, "Outcome"], ...] = ()
    slow: Slow | None = None

    def __str__(self) -> str:
        share = self.cost.padding_share
        waste = f"; {min(share, 0.99):.0%} of the tensor cores' work is padding" if share else ""
        return (
            f"{self.description}; cost: {self.cost.smem_bytes} SMEM bytes, "
            f"{self.cost.tmem_columns} TMEM columns{waste}"
        )


def joined(outcomes: Iterable[tuple[Position, Outcome]]) -> Outcome:
    """The first is for the op that woke the rewrite."""
    (_, first), *others = outcomes
    return dataclasses.replace(first, others=tuple(others))


@dataclasses.dataclass(frozen=True)
class WithPeers:
    """Marks an `apply` that also takes the kernel's later ops that break the same rule.

    It mends as many of those as it can, since each rewrite is followed by a new analysis. It
    declines only for its own op, and a peer that it leaves out gets its own turn.
    """

    function: Callable[[ir.Operation, Kernel, Iterable[ir.Operation]], Outcome]

    def __call__(
        self, op: ir.Operation, kernel: Kernel, peers: Iterable[ir.Operation] = ()
    ) -> Outcome:
        return self.function(op, kernel, peers)


@dataclasses.dataclass(frozen=True)
class Rewrite:
    name: str
    rule: Rule
    apply: Callable[[ir.Operation, Kernel], Outcome]
    # It only changes attributes, and keeps the kernel's analysis true.
    is_in_place: bool = False
    # It erases other faulty ops too, along with the one that it is given.
    erases_others: bool = False
    # It hides ops from the other rewrites, and so waits until they have nothing left to do.
    is_last: bool = False
    # For one that remakes the whole kernel, and so runs once: why a fault may outlive it.
    outlived_because: str | None = None

    def run(self, op: ir.Operation, kernel: Kernel, peers: Sequence[ir.Operation]) -> Outcome:
        with op.location:
            if isinstance(self.apply, WithPeers) and len(peers) >= LEAST_PEERS:
                return self.apply(op, kernel, peers)
            return self.apply(op, kernel)


def require_sole_owner(kernel: Kernel, buffer: Buffer) -> None:
    """Declines unless the kernel can tell nothing about where the buffer's elements lie."""
    if op := next((access.op for access in buffer.accesses if access.is_opaque), None):
        raise Declined(
            f"{buffer} is an operand of {op.name}, which may rely on its layout "
            f"(in Pallas: {pallas_name(op)})"
        )
    if not buffer.is_traced:
        raise Declined(f"{buffer} is used through a reshaped or strided view")
    require_unentangled(kernel, buffer)


def require_unentangled(kernel: Kernel, buffer: Buffer, *obstacles: ir.Operation) -> None:
    if other := next(entangled_with(kernel, buffer), None):
        raise Declined(
            f"{buffer} shares its memory with {other}, and data may pass from one to the other",
            obstacles,
        )


def require_only(buffer: Buffer, paddable: Collection[str]) -> None:
    if other := next((a.op for a in buffer.accesses if a.op.name not in paddable), None):
        raise Declined(f"{buffer} is an operand of {pallas_name(other)}, which cannot be padded")


def require_allocated_here(buffer: Buffer) -> None:
    if not buffer.slices:
        raise Declined(f"the kernel does not allocate {buffer} itself")
