"""Pads the values that fit no register layout, along the axes in which no MMA has a say.

A slice of a padded product is such a value, and so is a matrix that shares only its rows with one.
"""

import collections
from collections.abc import Mapping

from mosaic_passes.ir import buffers, layouts, vectors
from mosaic_passes.ir.ops import is_smem, is_tmem, owner, round_up, uses
from mosaic_passes.ir.vectors import Vector
from mosaic_passes.rewrites.fit.axes import Axis, Padding
from mosaic_passes.rewrites.fit.ties import Obstructed, Ties

# With more, sharing 64 rows among the warps takes fewer registers.
_MAX_ROWS_IN_EVERY_WARP = 16
_TRANSFERS = buffers.VECTOR_LOAD, buffers.VECTOR_STORE, buffers.ASYNC_STORE_SMEM
_ROWS, _COLUMNS = layouts.EVERY_WARP_LAYOUT.tiles[0]


def paddings_besides(ties: Ties, chosen: Mapping[Axis, Padding]) -> dict[Axis, Padding]:
    """For the values that are computed from those that the `chosen` paddings change."""
    if ties.layouts.decided:
        return {}
    flows = {ties.flows.find(axis) for axis, padding in chosen.items() if padding.changes}
    taken = _taken(ties) | set(chosen)
    flows = _through_smem(flows, ties, others=set(map(ties.flows.find, taken)))
    paddings: dict[Axis, Padding] = {}
    obstacles = set()
    # A vector may be a matrix's columns, which need less padding than its rows.
    for value in sorted(ties.vectors, key=lambda value: value.type.rank == 1):
        axes = ties.axes([value])[-2:]
        if not axes or ties.flows.find(axes[0]) not in flows or _needs_no_layout(value, ties):
            continue
        for axis, tile in zip(axes, (_row_tile(axes[0].size), _COLUMNS), strict=False):
            if axis in taken or axis in paddings:
                continue
            if not axis.blocker:
                paddings[axis] = Padding(axis.size, round_up(axis.size, tile))
            elif axis.size % _ROWS:
                obstacles |= axis.obstacles
    if obstacles:
        raise Obstructed(*obstacles)
    return paddings


def _through_smem(flows: set[Axis], ties: Ties, others: set[Axis]) -> set[Axis]:
    """Adds those that meet one in a buffer, except the `others`, which are planned with an MMA."""
    meeting: dict[buffers.Buffer, set[Axis]] = collections.defaultdict(set)
    for op in ties.ops:
        if op.name in _TRANSFERS and is_smem((memref := vectors.transferred(op)[1]).type):
            axes = ties.axes([vectors.transferred(op)[0]])
            meeting[ties.kernel.buffer(memref)].update(map(ties.flows.find, axes))
    while more := {f for met in meeting.values() if met & flows for f in met} - flows - others:
        flows = flows | more
    return flows


def _row_tile(rows: int) -> int:
    return layouts.WGMMA_LAYOUT.tiles[0][0] if rows > _MAX_ROWS_IN_EVERY_WARP else _ROWS


def _taken(ties: Ties) -> set[Axis]:
    operands = (mma.operand(number) for mma in ties.mmas for number in range(3))
    in_tmem = (value for op in ties.ops for value in op.operands if is_tmem(value.type))
    grown = (*ties.operands, *(each for each in map(ties.kernel.buffer, in_tmem) if each.slices))
    return {
        *(ties.axis(value, dim) for value in operands for dim in range(2)),
        *(ties.buffer_axis(each, dim) for each in grown for dim in range(each.type.rank)),
    }


def _needs_no_layout(value: Vector, ties: Ties) -> bool:
    maker, users = owner(value), [user for user, _ in uses(value)]
    if any(op in ties.boundary for op in (maker, *users)):
        return False
    # JAX merges the two broadcasts that `keepdims` leads to, before it infers layouts.
    is_merged = all(op.name == vectors.BROADCAST_IN_DIM for op in (maker, *users))
    return is_merged or vectors.is_flattened_to_reduce(maker) or ties.layouts.is_splat(value)
