"""Bulk operations on contiguous bytes: `cp.async.bulk`, `cp.reduce.async.bulk` and `st.bulk`."""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.memory import Memory
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.copies import reductions
from mosaic_sim.ops.copies.groups import defer_in_bulk_group
from mosaic_sim.ops.copies.receivers import receivers_reader
from mosaic_sim.ops.decoding import Op, Step, for_each_thread, instruction
from mosaic_sim.ops.operands import address_reader, constant, reader
from mosaic_sim.ptx.elements import CHUNK
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Register
from mosaic_sim.ptx.types import Array

# Has the arguments of `Memory.write`.
_Write = Callable[[Memory, int, Array], None]
_FILL_UNIT = 8


def _check_size(size: int, unit: int) -> None:
    if size % unit:
        raise UndefinedBehavior(f"the size must be a multiple of {unit} bytes, but is {size}")


def _checked(memory: Memory, offset: int, size: int, access: str) -> tuple[Memory, int]:
    """A copy of no bytes reaches no memory. JAX clamps one that is out of bounds to that."""
    if not size:
        return memory, memory.start
    memory.check(offset, size, access, alignment=CHUNK)
    return memory, offset


def _source_reader(op: Op, space: str) -> Callable[[Threads, int], tuple[Callable[[], Array], int]]:
    """Gives a function that reads one thread's source, and its size."""
    address, sizes = address_reader(op.operands[1]), reader(op.operands[2], "u32")

    def find(t: Threads, lane: int) -> tuple[Callable[[], Array], int]:
        _check_size(size := int(sizes(t)[lane]), CHUNK)
        memory, offset = _checked(*spaces.locate(t, space, int(address(t)[lane])), size, "read")
        return functools.partial(memory.read, offset, size), size

    return find


def _reducing_write(op: Op) -> _Write:
    operation, flushes = op.choice(*reductions.OPERATIONS), not op.flag("noftz")
    put = reductions.reducing(reductions.combiner(op, operation, op.type(), flushes))

    def write(memory: Memory, offset: int, data: Array) -> None:
        put(memory, np.arange(offset, offset + len(data), CHUNK), data.reshape(-1, CHUNK))

    return write


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(op: Op) -> Step:
    write = _reducing_write(op) if "reduce" in op.name else Memory.write
    op.ignore("L2::cache_hint")
    space, source = op.space(), op.space()
    match space, source:
        case "global", "shared":
            return _to_global(op, write)
        case ("shared" | "shared::cluster", "global") | ("shared::cluster", "shared"):
            return _to_shared(op, space, source, write)
    raise op.unsupported()


def _to_shared(op: Op, space: str, source_space: str, write: _Write) -> Step:
    source_of = _source_reader(op, source_space)
    receivers_of = receivers_reader(op, space, op.operands[0], op.operands[3], mask_index=4)

    def issue(t: Threads, lane: int) -> None:
        (read, size), receivers = source_of(t, lane), receivers_of(t, lane)
        block, _ = receivers.blocks[0]
        if source_space == "shared" and block is t.block:
            raise UndefinedBehavior("a bulk copy from shared memory must go to another block's")
        _, offset = _checked(block.shared, receivers.offset, size, "write")
        t.defer(lambda: receivers.deliver(read(), lambda shared, data: write(shared, offset, data)))

    return for_each_thread(issue)


def _to_global(op: Op, write: _Write) -> Step:
    op.ignore("bulk_group")
    source_of, address = _source_reader(op, "shared"), address_reader(op.operands[0])
    byte_mask = reader(op.operands[-1], "u16") if op.flag("cp_mask") else None

    def issue(t: Threads, lane: int) -> None:
        read, size = source_of(t, lane)
        memory, offset = _checked(*spaces.locate(t, "global", int(address(t)[lane])), size, "write")
        put = functools.partial(_write_masked, int(byte_mask(t)[lane])) if byte_mask else write
        defer_in_bulk_group(t, lane, read, functools.partial(put, memory, offset))

    return for_each_thread(issue)


def _write_masked(mask: int, memory: Memory, offset: int, data: Array) -> None:
    chosen = np.flatnonzero(mask >> np.arange(len(data)) % CHUNK & 1)
    memory.scatter(offset + chosen, data[chosen, None])


@instruction("st.bulk")
def _fill(op: Op) -> Step:
    op.flag("weak")
    space, (destination, count, value) = op.space(), op.operands
    if constant(value):
        raise op.unsupported("it can store only zeros")
    address = address_reader(destination, space)
    sizes = reader(count, f"u{count.bits if isinstance(count, Register) else 64}")

    def fill(t: Threads, lane: int) -> None:
        _check_size(size := int(sizes(t)[lane]), _FILL_UNIT)
        block, offset = spaces.locate_shared(t, int(address(t)[lane]), space)
        block.shared.check(offset, size, "write", alignment=_FILL_UNIT)
        block.shared.write(offset, np.zeros(size, np.uint8))

    return for_each_thread(fill)
