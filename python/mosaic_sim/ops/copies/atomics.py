"""`atom` and `red`. Threads that name the same address take turns, the lowest first."""

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.copies import reductions
from mosaic_sim.ops.decoding import ORDERING, Op, Step, instruction
from mosaic_sim.ops.operands import address_reader, bytes_reader, bytes_writer, items_of
from mosaic_sim.ops.polling import poll_memory
from mosaic_sim.ptx.errors import InvalidAccess
from mosaic_sim.ptx.syntax import Vector
from mosaic_sim.ptx.types import DTYPES, Array


def _compare_and_swap(old: Array, operands: Array) -> Array:
    expected, new = np.hsplit(operands, 2)
    return np.where((old == expected).all(axis=1, keepdims=True), new, old)


_EXCHANGES: dict[str, reductions.Combine] = {"exch": lambda old, new: new, "cas": _compare_and_swap}


@instruction("atom", "red")
def _atomic(op: Op) -> Step:
    op.ignore(ORDERING, "L2::cache_hint")
    space, type_, has_result = op.space(), op.type(), op.name == "atom"
    write = bytes_writer(op.operands[0], type_) if has_result else None
    target, *sources = op.operands[has_result:]
    address = address_reader(target, space)
    is_vector, flushes = op.option("v2", "v4", "v8"), not op.flag("noftz")
    operation = op.choice(*reductions.OPERATIONS, *_EXCHANGES)
    in_shared = _EXCHANGES.get(operation) or reductions.combiner(op, operation, type_)
    in_global = _EXCHANGES.get(operation) or reductions.combiner(op, operation, type_, flushes)
    source = Vector(tuple(sources[:2])) if operation == "cas" else sources[0]
    operands_of = bytes_reader(source, type_)
    size = DTYPES[type_].itemsize * len(items_of(sources[0]))

    def step(t: Threads) -> Outcome:
        addresses = address(t)[t.mask.lanes]
        operands, met = operands_of(t), np.empty((len(addresses), size), np.uint8)
        device, blocks = t.block.device, t.block.cluster.blocks
        unreachable = t.warpgroup.local, device.parameters, device.constants
        for memory, selection, offsets in spaces.in_turn(t, spaces.split(t, space, addresses)):
            is_shared = any(memory is block.shared for block in blocks)
            if memory in unreachable or (is_shared and is_vector):
                raise InvalidAccess(f"this atomic operation cannot reach {memory.name}")
            combine = in_shared if is_shared else in_global
            met[selection] = reductions.update(memory, offsets, operands[selection], combine, size)
        if not write:
            return None
        write(t, met)
        return poll_memory(t, space, addresses, met)

    return step
