"""`st.async` and `red.async`: from registers to a block's shared memory, or to global memory."""

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.mbarrier import MBarrier, mbarrier_in
from mosaic_sim.machine.memory import RANK_SHIFT, Memory
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.copies import reductions
from mosaic_sim.ops.copies.receivers import COMPLETE_TX, misplaced_mbarrier
from mosaic_sim.ops.decoding import ORDERING, Op, Step, instruction
from mosaic_sim.ops.operands import address_reader, bytes_reader
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array


@instruction("st.async", "red.async")
def _write_later(op: Op) -> Step:
    type_ = op.type()
    put: reductions.Put = Memory.scatter
    if op.name == "red.async":
        operation = op.choice(*reductions.OPERATIONS)
        put = reductions.reducing(reductions.combiner(op, operation, type_))
    else:
        op.option("v2", "v4")
    op.ignore(ORDERING, "mmio", COMPLETE_TX)
    space, (destination, source, *mbarrier) = op.space(), op.operands
    address, data_of = address_reader(destination, space), bytes_reader(source, type_)
    barrier_address = address_reader(mbarrier[0], space) if mbarrier else None

    def step(t: Threads) -> None:
        addresses, data, signals = address(t)[t.mask.lanes], data_of(t), []
        if barrier_address:
            signals = _signals(t, space, addresses, barrier_address(t)[t.mask.lanes])
        parts = spaces.split(t, space, addresses)

        def complete() -> None:
            for memory, selection, offsets in spaces.in_turn(t, parts):
                put(memory, offsets, data[selection])
            for barrier, threads in signals:
                barrier.complete_tx(threads * data.shape[-1])

        t.defer(complete)

    return step


def _signals(t: Threads, space: str, targets: Array, barriers: Array) -> list[tuple[MBarrier, int]]:
    """Each mbarrier at the addresses `barriers`, and how many threads signal it."""
    if len(t.block.cluster.blocks) == 1:
        raise UndefinedBehavior(
            "an asynchronous store to shared memory needs a cluster of 2 or more blocks, not 1"
        )
    if len(strays := np.flatnonzero((targets ^ barriers) >> RANK_SHIFT)):
        blocks = (spaces.locate_shared(t, int(a[strays[0]]), space)[0] for a in (targets, barriers))
        raise misplaced_mbarrier(*blocks)
    addresses, counts = np.unique(barriers, return_counts=True)
    return [
        (mbarrier_in(*spaces.locate_shared(t, address, space)), count)
        for address, count in zip(addresses.tolist(), counts.tolist(), strict=True)
    ]
