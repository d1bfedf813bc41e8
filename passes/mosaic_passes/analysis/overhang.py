"""What becomes of a contiguous copy at the edges of its array.

A tensor map clips along every dimension. Without one, JAX moves a run of bytes that it cuts at the
array's end, and drops whole if it starts before the array. A load that promises to stay inside
the array is not even cut.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.integers import facts_of
from mosaic_passes.analysis.sampling import always_holds
from mosaic_passes.ir.buffers import ASYNC_STORE
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import attribute_value, constant_value, outside_warp_map, owner, producer


class Bound(NamedTuple):
    """The run of bytes is right if the start along `axis` is from 0 to `last`."""

    axis: int
    # None if it may overhang the far edge.
    last: int | None

    def holds_for(self, start: int | None) -> bool:
        return start is not None and start >= 0 and (self.last is None or start <= self.last)


def contiguous_copy(op: ir.Operation, kernel: Kernel) -> tma.TmaCopy | None:
    """The copy, if it needs no tensor map, or would need none in an untiled buffer."""
    copy = tma.tma_copy(op, kernel)
    if not copy or not copy.may_be_bulk or len(tma.gmem_starts(op)) != len(copy.lengths):
        return None
    return copy if tma.transformed(kernel, copy, copy.transforms or Transforms()).is_bulk else None


def promises_bounds(op: ir.Operation) -> bool:
    return attribute_value(op, "oob_fill_mode") == mosaic_gpu.OOBFillMode.kPromiseInBounds


def unproven_bounds(op: ir.Operation, copy: tma.TmaCopy, kernel: Kernel) -> list[Bound]:
    starts, lengths = tma.gmem_starts(op), [abs(length) for length in copy.lengths]
    spans = list(zip(copy.gmem_shape, lengths, strict=True))
    outermost = next((axis for axis, span in enumerate(spans) if span != (1, 1)), None)
    unproven = []
    for axis, (size, length) in enumerate(spans):
        # A load may fill with anything what lies outside the array.
        is_open = axis == outermost if op.name == ASYNC_STORE else not promises_bounds(op)
        bound, start = Bound(axis, None if is_open else size - length), starts[axis]
        # Such a copy lies wholly before the array or not at all.
        in_steps = axis == outermost and facts_of(start, kernel).remainder_by(length) == 0
        if not (is_open and in_steps) and not _always_holds(bound, start, op, kernel):
            unproven.append(bound)
    return unproven


def _always_holds(bound: Bound, start: ir.Value, op: ir.Operation, kernel: Kernel) -> bool:
    start = source = outside_warp_map(start)
    facts = facts_of(start, kernel)
    if facts.modulus == 0:
        return bound.holds_for(facts.remainder)
    if bound.last is None and facts.is_not_negative:
        return True
    # The copies of an unrolled loop share this, which is cheap beside following their conditions.
    while (cast := producer(source)) and cast.name == "arith.index_cast":
        source = outside_warp_map(cast.operands[0])
    if producer(source) and _holds_where_computed(kernel, bound, source):
        return True
    return always_holds(kernel, op, start, bound.holds_for)


@derived
def _holds_where_computed(kernel: Kernel, bound: Bound, start: ir.Value) -> bool:
    if (constant := constant_value(start)) is not None:
        return bound.holds_for(constant)
    return always_holds(kernel, owner(start), start, bound.holds_for)


class Run(NamedTuple):
    """In elements."""

    # How many of the box lie in the array.
    inside: int
    # How many JAX moves, if it cuts the run.
    moved: int
    leaves_array: bool


def run_from(starts: Sequence[int], copy: tma.TmaCopy) -> Run:
    offset, inside = 0, 1
    for start, size, length in zip(starts, copy.gmem_shape, map(abs, copy.lengths), strict=True):
        offset = offset * size + start
        inside *= max(min(start + length, size) - max(start, 0), 0)
    whole, left = abs(math.prod(copy.lengths)), math.prod(copy.gmem_shape) - offset
    moved = 0 if offset < 0 else max(min(whole, left), 0)
    return Run(inside, moved, moved < whole)
