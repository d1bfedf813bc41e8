"""`atom` and `red`. Threads that name the same address take turns, the lowest first."""

from collections.abc import Callable

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.control.moves import poll_memory
from mosaic_sim.ops.copies import reductions
from mosaic_sim.ops.decoding import ORDERING, Op, Step, instruction
from mosaic_sim.ops.operands import address_reader, items_of, spread, vector_reader, vector_writer
from mosaic_sim.ptx.errors import InvalidAccess
from mosaic_sim.ptx.syntax import Operand, Vector
from mosaic_sim.ptx.types import DTYPES, Array


def bytes_reader(operand: Operand, type_: str) -> Callable[[Threads], Array]:
    """Gives a row of bytes for each executing thread."""
    values = vector_reader(operand, type_)
    return lambda t: values(t).T.take(t.mask.lanes, axis=0).view(np.uint8)


def _exchange(old: Array, new: Array) -> Array:
    return new


def _compare_and_swap(old: Array, operands: Array) -> Array:
    expected, new = np.hsplit(operands, 2)
    return np.where((old == expected).all(axis=1, keepdims=True), new, old)


def _updater(
    op: Op, space: str, type_: str, sources: tuple[Operand, ...]
) -> Callable[[Threads, Array], Array]:
    """Gives what the executing threads meet at their addresses, as rows of bytes."""
    op.ignore(*ORDERING, "L2::cache_hint")
    is_vector, flushes = op.option("v2", "v4", "v8"), not op.flag("noftz")
    operation = op.choice(*reductions.OPERATIONS, "exch", "cas")
    in_shared: reductions.Combine
    in_global: reductions.Combine
    if operation in ("exch", "cas"):
        in_shared = in_global = _exchange if operation == "exch" else _compare_and_swap
    else:
        in_shared = reductions.required_combiner(op, operation, type_)
        in_global = reductions.required_combiner(op, operation, type_, flushes)
    operands_of = bytes_reader(Vector(sources[:2]) if operation == "cas" else sources[0], type_)
    size = DTYPES[type_].itemsize * len(items_of(sources[0]))

    def update(t: Threads, addresses: Array) -> Array:
        operands, met = operands_of(t), np.empty((len(addresses), size), np.uint8)
        device, blocks = t.block.device, t.block.cluster.blocks
        unreachable = t.warpgroup.local, device.parameters, device.constants
        for memory, selection, offsets in spaces.in_turn(t, spaces.split(t, space, addresses)):
            is_shared = any(memory is block.shared for block in blocks)
            if memory in unreachable or (is_shared and is_vector):
                raise InvalidAccess(f"this atomic operation cannot reach {memory.name}")
            combine = in_shared if is_shared else in_global
            met[selection] = reductions.update(memory, offsets, operands[selection], combine, size)
        return met

    return update


@instruction("atom")
def _atomic(op: Op) -> Step:
    space, type_ = op.space(), op.type()
    write, address = vector_writer(op.operands[0], type_), address_reader(op.operands[1], space)
    update = _updater(op, space, type_, op.operands[2:])

    def step(t: Threads) -> Outcome:
        addresses = address(t)[t.mask.lanes]
        met = update(t, addresses)
        write(t, spread(t, met).view(DTYPES[type_]).T)
        return poll_memory(t, space, addresses, met)

    return step


@instruction("red")
def _reduce(op: Op) -> Step:
    space = op.space()
    address = address_reader(op.operands[0], space)
    update = _updater(op, space, op.type(), op.operands[1:])

    def step(t: Threads) -> None:
        update(t, address(t)[t.mask.lanes])

    return step
