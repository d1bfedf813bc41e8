"""Whether data can pass between buffers that share memory.

Pallas overlaps buffers in two ways. Scopes that are never open together reuse the same bytes,
and no data passes. The members of a `RefUnion` are live together, and a kernel may write one
and read another. Moving or re-tiling a buffer is sound only in the absence of that.
"""

import functools

from mosaic_passes.analysis import buffers, views
from mosaic_passes.analysis.buffers import Access, Buffer, root_of
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.mma import TCGEN05_MMA
from mosaic_passes.analysis.ops import (
    ancestors,
    constant_value,
    operand_group,
    precedes,
    producer,
)

# Pallas counts scoped buffers from 1, and gives the members of a union a 64-bit hash.
MAX_SCOPED_ALIAS_ID = 2**31

_LOOPS = {"scf.for", "scf.while"}
_ACCUMULATE_OPERAND, _LOAD_PREDICATE_GROUP = 3, 4


def overlapping(kernel: Kernel, buffer: Buffer) -> list[Buffer]:
    """The other buffers that the kernel uses in the same memory."""
    if not buffer.slices:
        return []
    return [
        other
        for other in kernel.buffers(buffer.slices[0].name)
        if other is not buffer
        and other.accesses
        and _allocation(other) == _allocation(buffer)
        and other.offset < buffer.offset + buffer.footprint
        and buffer.offset < other.offset + other.footprint
    ]


def entangled_with(kernel: Kernel, buffer: Buffer) -> Buffer | None:
    """A buffer that may write what `buffer` reads, or read what it writes."""
    others = overlapping(kernel, buffer) if buffer.accesses else []
    return next((other for other in others if not _independent(kernel, buffer, other)), None)


def _allocation(buffer: Buffer) -> list[object]:
    return [root_of(source) for source in buffer.slices[0].operands]


def _in_order(buffer: Buffer) -> list[Access]:
    def compare(a: Access, b: Access) -> int:
        return precedes(b.op, a.op) - precedes(a.op, b.op)

    return sorted(buffer.accesses, key=functools.cmp_to_key(compare))


def _independent(kernel: Kernel, one: Buffer, other: Buffer) -> bool:
    early, late = _in_order(one), _in_order(other)
    if precedes(late[0].op, early[0].op):
        one, other, early, late = other, one, late, early
    if not precedes(early[-1].op, late[0].op):
        return False

    both = (one, other)
    if (
        all(0 <= (buffer.alias_id or 0) < MAX_SCOPED_ALIAS_ID for buffer in both)
        and all(precedes(early[-1].op, op) for op in other.slices)
        and all(any(access.may_write for access in buffer.accesses) for buffer in both)
    ):
        return True  # The second scope opens after the first has closed.

    # Otherwise the order of the text must be the order of execution, and whichever buffer
    # runs after the other must be overwritten before it is read.
    around_both = {op.name for op in set(ancestors(early[-1].op)) & set(ancestors(late[0].op))}
    if kernel.warpgroups != 1 or buffers.WARP_MAP in around_both or any(map(_is_remote, both)):
        return False
    return _starts_afresh(other, late) and (not around_both & _LOOPS or _starts_afresh(one, early))


def _is_remote(buffer: Buffer) -> bool:
    """Whether another block of the cluster may access the buffer."""
    makers = (producer(value) for value in buffer.views)
    return any(op and op.name == views.CLUSTER_REF for op in makers) or any(
        access.op.name == buffers.ASYNC_STORE_SMEM
        or (access.op.name == buffers.ASYNC_LOAD and len(access.op.attributes["collective"]))
        for access in buffer.accesses
    )


def _starts_afresh(buffer: Buffer, accesses: list[Access]) -> bool:
    """Whether the first access overwrites the whole buffer, and always runs before the rest."""
    first = accesses[0]
    op = first.op
    if op.name == TCGEN05_MMA:
        overwrites = constant_value(op.operands[_ACCUMULATE_OPERAND]) == 0
    elif op.name == buffers.ASYNC_LOAD:
        overwrites = not operand_group(op, _LOAD_PREDICATE_GROUP)
    else:
        overwrites = not first.is_opaque and "atomic_type" not in op.attributes
    return (
        overwrites
        and first.may_write
        and [extent.size for extent in first.view.extents] == buffer.type.shape
        and all(op.block in _blocks_around(access) for access in accesses)
    )


def _blocks_around(access: Access) -> list[object]:
    return [op.block for op in ancestors(access.op) if op.parent is not None]
