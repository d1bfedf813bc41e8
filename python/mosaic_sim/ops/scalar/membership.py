"""The member mask of a warp's exchange: who takes part, and who must wait for whom."""

from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.masks import LANE, THREAD, WARP, WARPGROUP, mask_of
from mosaic_sim.machine.state import Move, Outcome, Threads
from mosaic_sim.ops.decoding import Op, Step
from mosaic_sim.ops.operands import reader
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate
from mosaic_sim.ptx.types import Array

# For each thread, the index of lane 0 of its warp.
FIRST_LANE = THREAD - LANE
# The `peers` of an exchange in which all 128 threads take part.
EVERYONE = np.ones((WARPGROUP, WARP), bool)

# Gets `peers`: for each of the 128 threads, which of the 32 lanes of its warp take part.
Exchange = Callable[[Threads, Array], None]


def among_members(op: Op, exchange: Exchange) -> Step:
    """Runs `exchange` once the threads that the last operand names have all arrived."""
    member_mask = op.operands[-1]
    if isinstance(member_mask, Immediate) and member_mask.value in (-1, 2**WARP - 1):
        op.converges = WARP
        return lambda t: exchange(t, EVERYONE if t.mask.is_full else by_lane(t.mask.array))
    read_masks = reader(member_mask, "b32")

    def step(t: Threads) -> Outcome:
        arrived, masks = t.mask, read_masks(t)
        members = (masks[:, None] >> LANE[:WARP] & 1).astype(bool)
        _check_own_lane(arrived.array, members, masks)
        # A thread with another mask is in another exchange.
        peers = members & by_lane(arrived.array) & (by_lane(masks) == masks[:, None])
        is_early = (members & by_lane(t.warpgroup.live.array) & ~peers).any(axis=1)
        early, t.mask = mask_of(arrived.array & is_early), mask_of(arrived.array & ~is_early)
        exchange(t, peers)
        t.mask = arrived
        return [Move(early, t.pc, gathers=True)] if early.bits else None

    return step


def by_lane(values: Array) -> Array:
    """For each of the 128 threads, the 32 values of its warp."""
    return values.reshape(-1, WARP).repeat(WARP, axis=0)


def lane_bits(flags: Array) -> Array:
    """Packs each row of 32 flags into a word."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


def _check_own_lane(executing: Array, members: Array, masks: Array) -> None:
    if len(outsiders := np.flatnonzero(executing & ~members[THREAD, LANE])):
        thread = outsiders[0]
        raise UndefinedBehavior(
            f"the member mask must include the executing lane {LANE[thread]}, "
            f"but is {masks[thread]:#010x}"
        )
