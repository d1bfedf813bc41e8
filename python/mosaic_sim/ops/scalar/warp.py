"""Exchanges between the threads of a warp."""

import functools

import numpy as np

from mosaic_sim.machine.masks import LANE, THREAD, WARP, WARPGROUP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import constant, reader, value_and_flag_writers, writer
from mosaic_sim.ops.scalar.logic import REDUCTIONS
from mosaic_sim.ops.scalar.membership import EVERYONE, FIRST_LANE, among_members, by_lane, lane_bits
from mosaic_sim.ops.scalar.overloads import Function
from mosaic_sim.ptx.syntax import Immediate
from mosaic_sim.ptx.types import Array

_POISON = np.uint32(0xFFFFFFFF)
_VOTES: dict[str, Function] = {
    "all": lambda ayes, voters: ayes == voters,
    "any": lambda ayes, voters: ayes != 0,
    "uni": lambda ayes, voters: (ayes == voters) | (ayes == 0),
    "ballot": lambda ayes, voters: ayes,
}


@instruction("shfl.sync")
def _shuffle(op: Op) -> Step:
    route = functools.partial(_route, op.choice("up", "down", "bfly", "idx"))
    write, write_in_range = value_and_flag_writers(op.operands[0])
    _, a, b, c, _ = op.operands
    values, lanes, limits = reader(a, op.choice("b32")), reader(b, "u32"), reader(c, "u32")
    is_fixed = isinstance(b, Immediate) and isinstance(c, Immediate)
    fixed = route(constant(b), constant(c)) if is_fixed else None

    def exchange(t: Threads, peers: Array) -> None:
        sources, in_range = fixed or route(lanes(t), limits(t))
        result = values(t)[sources]
        if peers is not EVERYONE:
            # What comes from an absent lane is unpredictable, but a kernel may discard it.
            result = np.where(peers[THREAD, sources % WARP], result, _POISON)
        write(t, result)
        write_in_range(t, in_range)

    return among_members(op, exchange)


def _route(mode: str, b: Array | int, c: Array | int) -> tuple[Array, Array]:
    """The thread from which each one reads, and whether the lane that it named is in range."""
    b, segment = b & 31, c >> 8 & 31
    bound = LANE & segment | c & 31 & ~segment
    if mode == "idx":
        source = LANE & segment | b & ~segment
    else:
        source = LANE ^ b if mode == "bfly" else LANE + b if mode == "down" else LANE - b
    in_range = source >= bound if mode == "up" else source <= bound
    return FIRST_LANE + np.where(in_range, source, LANE), in_range


@instruction("elect.sync")
def _elect(op: Op) -> Step:
    write_leader, write_is_leader = value_and_flag_writers(op.operands[0])
    usual = np.zeros(WARPGROUP, np.uint32), LANE == 0

    def exchange(t: Threads, peers: Array) -> None:
        # The ISA leaves the choice open, so long as it is always the same.
        leader, is_leader = usual
        if peers is not EVERYONE:
            leader = peers.argmax(axis=1).astype(np.uint32)
            is_leader = leader == LANE
        write_leader(t, leader)
        write_is_leader(t, is_leader)

    return among_members(op, exchange)


@instruction("vote.sync")
def _vote(op: Op) -> Step:
    count, write = _VOTES[op.choice(*_VOTES)], writer(op.operands[0], op.choice("pred", "b32"))
    votes = reader(op.operands[1], "pred")
    return among_members(
        op, lambda t, peers: write(t, count(lane_bits(peers & by_lane(votes(t))), lane_bits(peers)))
    )


@instruction("match")
def _match(op: Op) -> Step:
    op.choice("sync")
    needs_all = op.choice("any", "all") == "all"
    write, write_all_match = value_and_flag_writers(op.operands[0])
    values = reader(op.operands[1], op.choice("b32", "b64"))

    def exchange(t: Threads, peers: Array) -> None:
        matching = lane_bits(peers & (by_lane(values(t)) == values(t)[:, None]))
        all_match = matching == lane_bits(peers)
        write(t, matching * all_match if needs_all else matching)
        write_all_match(t, all_match)

    return among_members(op, exchange)


@instruction("redux.sync")
def _reduce(op: Op) -> Step:
    type_ = op.choice("b32", "u32", "s32", "f32")
    reduce = float_extremum(op) if type_ == "f32" else _integer_reduction(op)
    write, values = writer(op.operands[0], type_), reader(op.operands[1], type_)
    return among_members(op, lambda t, peers: write(t, reduce(by_lane(values(t)), peers)))


def _integer_reduction(op: Op) -> Function:
    name = op.choice(*REDUCTIONS)

    def reduce(rows: Array, peers: Array) -> Array:
        # In place of an absent lane: zero, or the thread's own value where twice changes nothing.
        neutral = 0 if name in ("add", "xor") else rows[THREAD, LANE, None]
        return REDUCTIONS[name].reduce(np.where(peers, rows, neutral), axis=1, dtype=rows.dtype)

    return reduce


def float_extremum(op: Op) -> Function:
    """From rows of f32, and which of them take part, to the bits of each row's `min` or `max`."""
    pick = np.min if op.choice("min", "max") == "min" else np.max
    takes_magnitudes, keeps_nan = op.flag("abs"), op.flag("NaN")
    neutral = np.iinfo(np.int32).max if pick is np.min else np.iinfo(np.int32).min

    def reduce(rows: Array, present: Array) -> Array:
        keys = _ordered((np.abs(rows) if takes_magnitudes else rows).view(np.int32))
        numbers = present & ~np.isnan(rows)
        best = _ordered(pick(keys, axis=1, where=numbers, initial=neutral))
        is_nan = (numbers != present).any(axis=1) if keeps_nan else ~numbers.any(axis=1)
        return np.where(is_nan, 0x7FFFFFFF, best)

    return reduce


def _ordered(bits: Array) -> Array:
    """Between the bits of floats and integers in the same order, with -0 below +0."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


@instruction("activemask")
def _active_mask(op: Op) -> Step:
    write = writer(op.operands[0], op.choice("b32"))
    return lambda t: write(t, lane_bits(t.mask.array).repeat(WARP))
