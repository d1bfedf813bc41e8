"""What each instruction means for the order of accesses. Barriers tell `Order` themselves."""

import functools
from collections.abc import Callable

from mosaic_sim.checks.order import Order, Stream
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ops.operands import constant
from mosaic_sim.ptx.syntax import Instruction

_Effect = Callable[[Order, Threads], None]

# By the start of the opcode. The first match holds.
_STREAMS = {
    "tcgen05.ld": Stream.TMEM_LOAD,
    "tcgen05.st": Stream.TMEM_STORE,
    "tcgen05.wait::ld": Stream.TMEM_LOAD,
    "tcgen05.wait::st": Stream.TMEM_STORE,
    "tcgen05.alloc": Stream.WARP,
    "tcgen05.dealloc": Stream.WARP,
    "tcgen05": Stream.TENSOR_CORE,
    "wgmma": Stream.WGMMA,
    "cp.async.bulk": Stream.BULK_STORE,
    "cp.reduce": Stream.BULK_STORE,
    "cp.async": Stream.COPY,
}
_FENCES: dict[str, _Effect] = {
    "fence.proxy.async::generic.release": Order.release_proxy,
    "fence.proxy.async::generic.acquire": Order.acquire_proxy,
    "fence": Order.fence,
    "membar": Order.fence,
    "barrier.cluster.arrive.relaxed": Order.arrived_relaxed,
    "tcgen05.fence::before_thread_sync": Order.fence_before_sync,
    "tcgen05.fence::after_thread_sync": Order.fence_after_sync,
}
_SYNCHRONIZING = {"volatile", "relaxed", "acquire", "release", "acq_rel"}


@functools.cache
def stream_of(opcode: str) -> Stream | None:
    """None for an operation that completes on an mbarrier."""
    if "mbarrier::complete_tx" in opcode:
        return None
    return next((s for start, s in _STREAMS.items() if opcode.startswith(start)), Stream.WARP)


@functools.cache
def is_atomic(opcode: str) -> bool:
    name, *modifiers = opcode.split(".")
    is_marked = name in ("ld", "st") and "async" not in modifiers and _SYNCHRONIZING & {*modifiers}
    return name in ("atom", "red") or modifiers[:1] == ["reduce"] or bool(is_marked)


@functools.cache
def has_cluster_scope(opcode: str) -> bool:
    """For an mbarrier instruction. `.shared::cluster` says only where the mbarrier is."""
    return "cluster" in opcode.split(".")


def observed(instruction: Instruction, step: Step) -> Step:
    effect = _effect(instruction)
    if effect is None:
        return step

    def run(t: Threads) -> Outcome:
        # Threads that now have to wait show their clocks to nobody until the wait is over.
        outcome = step(t)
        if order := t.block.cluster.order:
            effect(order, t)
        return outcome

    return run


def _effect(instruction: Instruction) -> _Effect | None:
    opcode, stream = instruction.opcode, stream_of(instruction.opcode)
    if opcode.split(".")[:3] == ["fence", "proxy", "async"] and ".global" not in opcode:
        return Order.fence_proxy
    if fence := next((f for start, f in _FENCES.items() if opcode.startswith(start)), None):
        return fence
    if stream is None:
        return None
    if ".commit_group" in opcode:
        return lambda order, t: order.commit(t, stream)
    if ".wait_group" in opcode:
        pending = constant(instruction.operands[0])
        return lambda order, t: order.wait(t, stream, pending)
    if ".wait::" in opcode or ".wait_all" in opcode:
        return functools.partial(_commit_and_wait, stream)
    return _synchronize if stream is Stream.WARP and is_atomic(opcode) else None


def _commit_and_wait(stream: Stream, order: Order, t: Threads) -> None:
    order.commit(t, stream)
    order.wait(t, stream)


def _synchronize(order: Order, t: Threads) -> None:
    order.atomics.wait(order.warps(t))
    order.atomics.arrive(order.warps(t))
