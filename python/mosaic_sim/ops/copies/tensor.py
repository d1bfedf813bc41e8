"""TMA copies by a tensor map: `cp.async.bulk.tensor` and `cp.reduce.async.bulk.tensor`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from mosaic_sim.machine import spaces, tensor_map
from mosaic_sim.machine.mbarrier import MBarrier
from mosaic_sim.machine.memory import Memory
from mosaic_sim.machine.state import Threads
from mosaic_sim.machine.tensor_map import TensorMap
from mosaic_sim.ops.copies import boxes, reductions
from mosaic_sim.ops.copies.boxes import GlobalBox, SharedBox
from mosaic_sim.ops.copies.groups import defer_in_bulk_group
from mosaic_sim.ops.copies.receivers import receivers_reader
from mosaic_sim.ops.decoding import Op, Step, for_each_thread, instruction
from mosaic_sim.ops.operands import items_of, lane_address_reader, reader
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Address, Operand

_MAP_ALIGNMENT = 64
_LOAD_MODES = ("tile", "tile::gather4", "im2col")
_STORE_MODES = ("tile", "tile::scatter4", "im2col_no_offs")
_INTEGERS = ("u32", "s32", "u64", "s64")
_REDUCIBLE = {
    "add": ("u32", "s32", "u64", "f32", "f16", "bf16"),
    **dict.fromkeys(("min", "max"), (*_INTEGERS, "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
}


class TensorLoadIssued(NamedTuple):
    tensor: TensorMap
    # The instruction's coordinates.
    start: tuple[int, ...]
    box: GlobalBox
    # That of the first block which receives it.
    barrier: MBarrier


def _read_map(t: Threads, address: int, rank: int, is_im2col: bool) -> TensorMap:
    memory, offset = spaces.locate(t, "generic", address)
    memory.check(offset, tensor_map.SIZE, "tensor map", _MAP_ALIGNMENT)
    tensor = tensor_map.decode(memory.read(offset, tensor_map.SIZE).tobytes())
    if len(tensor.sizes) != rank:
        raise UndefinedBehavior(f"a {rank}-D copy has a {len(tensor.sizes)}-D tensor map")
    if bool(tensor.traversals) != is_im2col:
        copy, given = ("an im2col", "a tiled") if is_im2col else ("a tiled", "an im2col")
        raise UndefinedBehavior(f"{copy} copy has {given} tensor map")
    return tensor


def _box_reader(
    op: Op, operand: Operand, mode: str, is_store: bool
) -> Callable[[Threads, int], tuple[TensorMap, tuple[int, ...], GlobalBox]]:
    """Gives the part of the tensor that one thread's `[map, {coordinates}]` names."""
    rank = int(op.choice("1d", "2d", "3d", "4d", "5d")[0])
    is_im2col, is_listed = mode.startswith("im2col"), mode.startswith("tile::")
    if not isinstance(operand, Address) or len(operand.coordinates) != (5 if is_listed else rank):
        raise op.unsupported("its coordinates are not as expected")
    address = lane_address_reader(operand, "generic")
    coordinates = [reader(item, "s32") for item in operand.coordinates]
    offsets = [reader(item, "u16") for item in items_of(op.operands[3])] if mode == "im2col" else []

    def find(t: Threads, lane: int) -> tuple[TensorMap, tuple[int, ...], GlobalBox]:
        tensor, memory = _read_map(t, address(t, lane), rank, is_im2col), t.block.device.memory
        start = tuple([read(t).item(lane) for read in coordinates])
        if is_store:
            _check_store(tensor, start)
        if is_im2col:
            shifts = [read(t).item(lane) for read in offsets] or [0] * (rank - 2)
            rows = boxes.im2col_rows(tensor, start[1:], shifts)
        elif is_listed:
            rows = boxes.listed_rows(tensor, start[1:])
        else:
            return tensor, start, boxes.tile_box(memory, tensor, start)
        return tensor, start, boxes.box_of_rows(memory, tensor, start[0], rows)

    return find


def _check_store(tensor: TensorMap, start: tuple[int, ...]) -> None:
    if min(start) < 0:
        raise UndefinedBehavior(
            f"a TMA store cannot start at negative coordinates, but has {start}"
        )
    for lower, upper, _ in tensor.traversals:
        if lower < 0 or upper > 0:
            raise UndefinedBehavior(
                f"an im2col store needs its corners within the tensor, but has {(lower, upper)}"
            )


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _copy(op: Op) -> Step:
    op.ignore("L2::cache_hint")
    operation = op.choice(*_REDUCIBLE) if "reduce" in op.name else None
    match op.space(), op.space():
        case "shared" | "shared::cluster" as space, "global" if not operation:
            return _load(op, space)
        case "global", "shared":
            return _store(op, operation)
    raise op.unsupported()


def _load(op: Op, space: str) -> Step:
    destination, source, mbarrier = op.operands[:3]
    mode = op.option(*_LOAD_MODES) or "tile"
    box_of = _box_reader(op, source, mode, is_store=False)
    receivers_of = receivers_reader(op, space, destination, mbarrier, 4 if mode == "im2col" else 3)

    def issue(t: Threads, lane: int) -> None:
        (tensor, start, box), receivers = box_of(t, lane), receivers_of(t, lane)
        if events := t.block.cluster.events:
            events.emit(TensorLoadIssued(tensor, start, box, receivers.blocks[0][1]))
        shared = SharedBox(receivers.offset, box.shape, tensor.swizzle)
        t.defer(lambda: receivers.deliver(box.read(), shared.write))

    return for_each_thread(issue)


def _store(op: Op, operation: str | None) -> Step:
    op.ignore("bulk_group")
    box_of = _box_reader(op, op.operands[0], op.option(*_STORE_MODES) or "tile", is_store=True)
    address = lane_address_reader(op.operands[1])

    def issue(t: Threads, lane: int) -> None:
        tensor, _, box = box_of(t, lane)
        block, offset = spaces.locate_shared(t, address(t, lane), "shared")
        shared = SharedBox(offset, box.shape, tensor.swizzle)
        put = _reduction(op, operation, tensor.element) if operation else Memory.scatter
        read = functools.partial(shared.read, block.shared)
        defer_in_bulk_group(t, lane, read, functools.partial(box.write, put=put))

    return for_each_thread(issue)


def _reduction(op: Op, operation: str, element: str) -> reductions.Put:
    if element not in _REDUCIBLE[operation]:
        raise UndefinedBehavior(
            f"TMA can {operation} {', '.join(_REDUCIBLE[operation])}, "
            f"but the tensor map has {element}"
        )
    # Subnormals stay: a map that flushes them has a type of its own, FLOAT32_FTZ.
    return reductions.reducing(reductions.combiner(op, operation, element))
