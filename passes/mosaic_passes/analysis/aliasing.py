"""Whether data can pass between buffers that share memory.

Pallas overlaps buffers in two ways. Scopes that are never open together reuse the same bytes,
and no data passes. The members of a `RefUnion` are live together, and a kernel may write one
and read another. Moving or re-tiling a buffer is sound only in the absence of that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis.own_data import reads_only_its_own
from mosaic_passes.ir import buffers, ops, views
from mosaic_passes.ir.buffers import Access, Buffer, root_of
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import ancestors, in_order, precedes, runs_with, walk

# Pallas counts scoped buffers from 1, and gives the members of a union a 64-bit hash.
MAX_SCOPED_ALIAS_ID = 2**31

_ACCUMULATE_OPERAND, _LOAD_PREDICATE_GROUP = 3, 4


class Passage(NamedTuple):
    source: Buffer
    reader: Buffer
    read: ir.Operation


def entangled_with(kernel: Kernel, buffer: Buffer) -> Iterator[Buffer]:
    """The buffers that may write what `buffer` reads, or read what it writes.

    The members of a union are taken to pass no data where each has writes for all its reads.
    """
    others = not_proven_apart(kernel, buffer)
    return (other for other in others if not _keep_to_themselves(kernel, buffer, other))


@derived
def _keep_to_themselves(kernel: Kernel, one: Buffer, other: Buffer) -> bool:
    return (
        any(_is_of_union(each.slices[0]) for each in (one, other))
        and reads_only_its_own(kernel, one, other)
        and reads_only_its_own(kernel, other, one)
    )


def taking_turns(kernel: Kernel, member: Buffer) -> list[Buffer]:
    """It and all that share its memory, also by way of others. Empty if data may pass."""
    contemporaries, group = _contemporaries(kernel, member.slices[0].name), [member]
    for each in group:
        group += [b for b in contemporaries.get(each, ()) if _overlap(each, b) and b not in group]
    are_apart = (_is_of_union(b.slices[0]) and not any(entangled_with(kernel, b)) for b in group)
    return group if all(are_apart) else []


def not_proven_apart(kernel: Kernel, buffer: Buffer) -> Iterator[Buffer]:
    """The buffers that share its memory, unless the order of the text shows that no data passes."""
    if not (buffer.accesses and buffer.slices):
        return iter(())
    others = _contemporaries(kernel, buffer.slices[0].name)[buffer]
    sharing = (other for other in others if _overlap(buffer, other))
    return (other for other in sharing if not _independent(kernel, buffer, other))


@derived
def union_members(kernel: Kernel) -> list[Buffer]:
    """Those in SMEM that the kernel uses."""
    slices = (op for op in kernel.ops(buffers.SLICE_SMEM) if _is_of_union(op))
    members = dict.fromkeys(kernel.buffer(op.result) for op in slices)
    return [member for member in members if member.accesses]


def sure_passages(kernel: Kernel) -> Iterator[Passage]:
    """Reads through a member of a union that get what was written through another."""
    members = union_members(kernel)
    written = [member for member in members if any(map(_may_change, member.accesses))]
    for reader in (member for member in members if member not in written):
        sources = [member for member in written if _overlap(member, reader)]
        for source in sources:
            is_alone = not any(_overlap(source, rival) for rival in sources if rival is not source)
            reads = [read for read in _in_order(reader) if _covers(source, reader, read)]
            if reads and is_alone and any(map(_is_write, source.accesses)):
                yield Passage(source, reader, reads[0].op)
    # With a second writer, only the order of the text can tell whose data is read.
    is_sequential = kernel.warpgroups == 1 and not kernel.ops(buffers.WARP_MAP)
    if len(written) > 1 and is_sequential and not any(map(_is_remote, members)):
        yield from _passages_in_program_order(kernel, members)


def _passages_in_program_order(kernel: Kernel, members: list[Buffer]) -> Iterator[Passage]:
    numbers = _numbers(kernel)
    accesses = [(member, access) for member in members for access in member.accesses]
    # For each member whose data is intact, the op that wrote all of it.
    intact: dict[Buffer, ir.Operation] = {}
    for member, access in sorted(accesses, key=lambda pair: numbers[pair[1].op]):
        for source in [s for s in intact if s is not member and _overlap(s, member)]:
            if _may_change(access):
                del intact[source]
            elif _covers(source, member, access) and runs_with(intact[source], access.op):
                yield Passage(source, member, access.op)
        if _is_write(access) and _is_whole(member, access):
            intact[member] = access.op


def possible_passages(kernel: Kernel) -> Iterator[Passage]:
    """Reads through a member of a union that are not known to get its own data."""
    for reader in union_members(kernel):
        reads = [
            access.op
            for access in _in_order(reader)
            if not _is_write(access) or "atomic_type" in access.op.attributes
        ]
        for source in not_proven_apart(kernel, reader) if reads else ():
            if any(map(_may_change, source.accesses)):
                yield Passage(source, reader, reads[0])


def _is_of_union(slice_: ir.Operation) -> bool:
    return not 0 <= (ops.attribute_value(slice_, "alias_id") or 0) < MAX_SCOPED_ALIAS_ID


def _covers(source: Buffer, reader: Buffer, read: Access) -> bool:
    """Whether `read` is sure to touch bytes of `source`, which overlaps its buffer."""
    is_inside = source.offset <= reader.offset and reader.end <= source.end
    return is_inside or _is_whole(reader, read)


def _may_change(access: Access) -> bool:
    return access.may_write and access.op.name != "memref.load"


def _is_write(access: Access) -> bool:
    return (access.may_write and not access.is_opaque) or access.op.name == "memref.store"


def _is_whole(buffer: Buffer, access: Access) -> bool:
    return [extent.size for extent in access.view.extents] == buffer.type.shape


def _numbers(kernel: Kernel) -> dict[ir.Operation, int]:
    """Of the whole function, as the canonicalizer may hoist a slice out of the launch."""
    function = next(op for op in ancestors(kernel.root) if kernel.module in (op, op.parent))
    return {op: number for number, op in enumerate(walk(function))}


def _overlap(one: Buffer, other: Buffer) -> bool:
    ranges_meet = other.offset < one.end and one.offset < other.end
    return ranges_meet and _allocation(other) == _allocation(one)


@derived
def _contemporaries(kernel: Kernel, slice_name: str) -> dict[Buffer, list[Buffer]]:
    """For each buffer in use, the others but those of scopes that close before or open after."""
    numbers = _numbers(kernel)

    def lifetime(buffer: Buffer) -> tuple[int, int]:
        if _is_of_union(buffer.slices[0]) or not any(a.may_write for a in buffer.accesses):
            return 0, len(numbers)
        ends = (numbers[walk(access.op)[-1]] for access in buffer.accesses)
        return min(numbers[op] for op in buffer.slices), max(ends)

    lifetimes = {b: lifetime(b) for b in kernel.buffers(slice_name) if b.accesses}
    found: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in lifetimes}
    alive: list[Buffer] = []
    for buffer in sorted(lifetimes, key=lambda buffer: lifetimes[buffer][0]):
        alive = [other for other in alive if lifetimes[other][1] >= lifetimes[buffer][0]]
        for other in alive:
            found[other].append(buffer)
        found[buffer] += alive
        alive.append(buffer)
    return found


def _allocation(buffer: Buffer) -> list[object]:
    return [root_of(source) for source in buffer.slices[0].operands]


@derived
def _in_order(buffer: Buffer) -> list[Access]:
    return sorted(buffer.accesses, key=lambda access: in_order(access.op))


def _independent(kernel: Kernel, one: Buffer, other: Buffer) -> bool:
    early, late = _in_order(one), _in_order(other)
    if precedes(late[0].op, early[0].op):
        one, other, early, late = other, one, late, early
    if not precedes(early[-1].op, late[0].op):
        return False

    both = (one, other)
    # The order of the text must be the order of execution, and whichever buffer
    # runs after the other must be overwritten before it is read.
    around_both = {op.name for op in set(ancestors(early[-1].op)) & set(ancestors(late[0].op))}
    if kernel.warpgroups != 1 or buffers.WARP_MAP in around_both or any(map(_is_remote, both)):
        return False
    runs_once = around_both.isdisjoint(ops.LOOPS)
    return _starts_afresh(other, late) and (runs_once or _starts_afresh(one, early))


def _is_remote(buffer: Buffer) -> bool:
    """Whether another block of the cluster may access the buffer."""
    makers = (ops.producer(value) for value in buffer.views)
    return any(op and op.name == views.CLUSTER_REF for op in makers) or any(
        access.op.name == buffers.ASYNC_STORE_SMEM
        or (access.op.name == buffers.ASYNC_LOAD and ops.array_attribute(access.op, "collective"))
        for access in buffer.accesses
    )


def _starts_afresh(buffer: Buffer, accesses: list[Access]) -> bool:
    """Whether the first access overwrites the whole buffer, and always runs before the rest."""
    first = accesses[0]
    op = first.op
    if op.name == TCGEN05_MMA:
        overwrites = ops.constant_value(op.operands[_ACCUMULATE_OPERAND]) == 0
    elif op.name == buffers.ASYNC_LOAD:
        overwrites = not ops.operand_group(op, _LOAD_PREDICATE_GROUP)
    elif op.name == buffers.CUSTOM_PRIMITIVE:
        overwrites = buffers.OVERWRITES in op.attributes
    else:
        overwrites = not first.is_opaque and "atomic_type" not in op.attributes
    return (
        overwrites
        and first.may_write
        and _is_whole(buffer, first)
        and all(runs_with(op, access.op) for access in accesses)
    )
