"""Which operations of the tensor cores follow each other without a commit and a wait."""

from mosaic_sim.checks.opcodes import Stream
from mosaic_sim.checks.order import ACTOR, EPOCH, Order
from mosaic_sim.machine.tensor_memory import MmaRunning
from mosaic_sim.ptx.types import Array


class Pipelines:
    """The MMAs that agree in all of `MmaRunning` execute in the order of their issue.

    The ISA's shape includes K. It is left out, as JAX mixes K=96 and K=64 within one product.
    """

    def __init__(self, order: Order) -> None:
        self._order = order
        # By the actor and the epoch of an MMA's stamp.
        self._of_mmas: dict[tuple[int, int], MmaRunning] = {}
        order.cluster.events.listen(MmaRunning, self._enter)

    def _enter(self, mma: MmaRunning) -> None:
        view = self._order.issued[self._order.cluster.device.actor]
        for warp, epoch in zip(view.warps.tolist(), view.epochs.tolist(), strict=True):
            self._of_mmas[self._order.actor(Stream.TENSOR_CORE, warp), epoch // EPOCH] = mma

    def differing(self, first: int, second: int) -> tuple[MmaRunning, MmaRunning] | None:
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
