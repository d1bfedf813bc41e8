"""Tells the buffers in SMEM whose first dimension counts the stages of a pipeline.

A stage is used again and again. So its copies take it by a remainder of a loop's counter, or if the
loop is unrolled, by the same constant more than once. A warpgroup's own part is neither.
"""

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import TMA_COPIES, Access, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.indices import constant_index
from mosaic_passes.ir.ops import LOOPS, outside_warp_map, owner

_REMAINDERS = ("arith.remsi", "arith.remui", "arith.andi")


@derived
def stage_count(buffer: Buffer) -> int:
    """1 if it has no stages."""
    if buffer.type.rank < 2 or not buffer.is_traced:
        return 1
    copies = [access for access in buffer.accesses if access.op.name in TMA_COPIES]
    if any(0 in copy.view.dims for copy in copies):
        return 1
    cycles = any(_cycles(index) for copy in copies for index in copy.view.extents[0].dynamic)
    fixed = [place for place in map(_fixed_place, copies) if place]
    return buffer.type.shape[0] if cycles or len(set(fixed)) < len(fixed) else 1


def _fixed_place(copy: Access) -> tuple[object, ...] | None:
    first, *others = copy.view.extents
    parts = list(map(constant_index, first.dynamic))
    start = first.start + sum(filter(None, parts))
    return None if None in parts else (copy.op.name, start, *others)


def _cycles(index: ir.Value) -> bool:
    pending, seen = [(index, False)], set()
    while pending:
        value, is_wrapped = pending.pop()
        op = owner(value := outside_warp_map(value))
        if op.name in LOOPS and is_wrapped:
            return True
        if (value, is_wrapped) not in seen:
            seen.add((value, is_wrapped))
            pending += ((each, is_wrapped or op.name in _REMAINDERS) for each in op.operands)
    return False
