"""Which operations of the tensor cores follow each other without a commit and a wait."""

from typing import NamedTuple

from mosaic_sim.checks.order import ACTOR, EPOCH, Order, Stream
from mosaic_sim.machine.state import Deferred
from mosaic_sim.ptx.types import Array


class Pipeline(NamedTuple):
    """The MMAs that agree in all of this execute in the order of their issue.

    The ISA's shape includes K. It is left out, as JAX mixes K=96 and K=64 within one product.
    """

    blocks: int
    m: int
    n: int
    # Of the accumulator's address.
    lane: int
    column: int

    def __str__(self) -> str:
        pair = " on a pair of blocks" * (self.blocks > 1)
        return f"{self.m}x{self.n}{pair} at lane {self.lane}, column {self.column}"


class Pipelines:
    def __init__(self, order: Order) -> None:
        self._order = order
        # By the actor and the epoch of an MMA's stamp.
        self._of_mmas: dict[tuple[int, int], Pipeline] = {}

    def enter(self, pipeline: Pipeline) -> None:
        """The operation that is about to complete is an MMA of `pipeline`."""
        operation = self._order.cluster.device.actor
        assert isinstance(operation, Deferred)
        assert operation.viewpoint
        warps, epochs = operation.viewpoint.warps, operation.viewpoint.epochs
        for warp, epoch in zip(warps.tolist(), epochs.tolist(), strict=True):
            self._of_mmas[self._order.actor(Stream.TENSOR_CORE, warp), epoch // EPOCH] = pipeline

    def differing(self, first: int, second: int) -> tuple[Pipeline, Pipeline] | None:
        """The pipelines of two stamps, if those are of MMAs that do not share one."""
        one = self._of_mmas.get((first & ACTOR, first // EPOCH))
        other = self._of_mmas.get((second & ACTOR, second // EPOCH))
        return (one, other) if one and other and one != other else None

    def follows(self, stamp: int, clocks: Array, earlier: int) -> bool:
        """Whether the operation of `stamp`, issued with `clocks`, queues up behind `earlier`.

        A copy or a shift is taken to keep its place among all the others.
        """
        stream, warp = self._order.owner(earlier & ACTOR)
        if warp is None or stream is not Stream.TENSOR_CORE or self.differing(earlier, stamp):
            return False
        return min(clocks[:, self._order.actor(Stream.WARP, warp)].tolist()) >= earlier
