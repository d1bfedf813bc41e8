"""Keeps each cluster's `Order` up to date, and starts the checks that rest on it."""

from collections.abc import Callable
from functools import cache, partial

from mosaic_sim.checks.accesses import SharedAccesses, TensorAccesses
from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.exits import check_exits
from mosaic_sim.checks.findings import Checks
from mosaic_sim.checks.opcodes import Stream, is_atomic, stream_of
from mosaic_sim.checks.order import Meeting, Order
from mosaic_sim.checks.phases import PhaseHistory
from mosaic_sim.checks.races import RaceDetector
from mosaic_sim.engine.execution import Executed, Reached
from mosaic_sim.machine import state
from mosaic_sim.machine.barrier import RoundAwaited, RoundEnded, RoundJoined, RoundStarted
from mosaic_sim.machine.mbarrier import MBarrierInitialized
from mosaic_sim.ops.operands import constant
from mosaic_sim.ptx.syntax import Instruction
from mosaic_sim.ptx.types import Array

_Effect = Callable[[Order, Array], None]

# By the start of the opcode. The first match holds.
_FENCES: dict[str, _Effect] = {
    "fence.proxy.async::generic.release": partial(Order.fence_proxy, as_of=Stream.RELEASED),
    "fence.proxy.async::generic.acquire": Order.acquire_proxy,
    "fence": Order.fence,
    "membar": Order.fence,
    "barrier.cluster.arrive.relaxed": Order.arrived_relaxed,
    "tcgen05.fence::before_thread_sync": Order.fence_before_sync,
    "tcgen05.fence::after_thread_sync": Order.fence_after_sync,
}


def listen(checks: Checks, flow: Dataflow, device: state.Device) -> None:
    barriers = sum(i.opcode.startswith("mbarrier.init") for i in device.module.instructions)
    orders: dict[state.Cluster, Order] = {}

    def follow_cluster(started: state.ClusterStarted) -> None:
        cluster, events = started.cluster, started.cluster.events
        order = orders[cluster] = Order(cluster, barriers)
        races = RaceDetector(order, checks)
        places = [p for block in cluster.blocks for p in SharedAccesses(block, races, flow).places]
        events.listen(state.TensorMemoryUsed, partial(TensorAccesses, races))
        events.listen(state.ClusterFinished, lambda _: orders.pop(cluster))
        events.listen(RoundStarted, partial(_follow_round, order))
        events.listen(MBarrierInitialized, lambda new: PhaseHistory(new.barrier, races))
        events.listen(state.ClusterFinished, lambda _: check_exits(races, places))

    def follow_instruction(reached: Reached) -> None:
        if effect := _effect(reached.instruction):
            reached.events.listen(Executed, partial(apply, effect))

    def apply(effect: _Effect, executed: Executed) -> None:
        # Threads that now have to wait show their clocks to nobody until the wait is over.
        order = orders[executed.t.block.cluster]
        effect(order, order.warps(executed.t))

    device.events.listen(state.ClusterStarted, follow_cluster)
    device.events.listen(Reached, follow_instruction)


def _follow_round(order: Order, started: RoundStarted) -> None:
    meeting, events = Meeting(order), started.round.events
    events.listen(RoundJoined, lambda joined: meeting.arrive(order.warps_of(*joined)))
    events.listen(RoundAwaited, lambda awaited: meeting.wait(order.warps_of(*awaited)))
    events.listen(RoundEnded, lambda _: meeting.end())


def _effect(instruction: Instruction) -> _Effect | None:
    if ".wait_group" in instruction.opcode and (stream := stream_of(instruction.opcode)):
        pending = constant(instruction.operands[0])
        return lambda order, warps: order.wait(warps, stream, pending)
    return _effect_of_opcode(instruction.opcode)


@cache
def _effect_of_opcode(opcode: str) -> _Effect | None:
    if opcode.split(".")[:3] == ["fence", "proxy", "async"] and ".global" not in opcode:
        return Order.fence_proxy
    if fence := next((f for start, f in _FENCES.items() if opcode.startswith(start)), None):
        return fence
    if (stream := stream_of(opcode)) is None:
        return None
    if ".commit_group" in opcode:
        return lambda order, warps: order.commit(warps, stream)
    if ".wait::" in opcode or ".wait_all" in opcode:
        return partial(_commit_and_wait, stream)
    return _synchronize if stream is Stream.WARP and is_atomic(opcode) else None


def _commit_and_wait(stream: Stream, order: Order, warps: Array) -> None:
    order.commit(warps, stream)
    order.wait(warps, stream)


def _synchronize(order: Order, warps: Array) -> None:
    order.atomics.wait(warps)
    order.atomics.arrive(warps)
