"""`mov`, `ld`, `st`, and conversions between state spaces."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mosaic_sim.machine import memory, spaces
from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.decoding import ORDERING, Formula, Op, Step, computing, elementwise, instruction
from mosaic_sim.ops.operands import (
    address_reader,
    bytes_reader,
    bytes_writer,
    items_of,
    reader,
    vector_reader,
    vector_writer,
    writer,
)
from mosaic_sim.ops.polling import poll_memory
from mosaic_sim.ptx.errors import InvalidAccess, Unsupported
from mosaic_sim.ptx.syntax import Address, Immediate, Operand, Sink, Symbol, Vector
from mosaic_sim.ptx.types import DTYPES, POISON, Array, bits_of

_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "mmio", "volatile")


@instruction("mov")
def _move(op: Op) -> Step:
    type_ = op.type()
    destination, source = op.operands
    if op.match("v[248]"):
        if len(items_of(destination)) != len(items_of(source)):
            raise op.unsupported("its vectors differ in length")
        rows, write_rows = vector_reader(source, type_), vector_writer(destination, type_)
        return lambda t: write_rows(t, rows(t))
    if isinstance(source, Vector):
        part = f"b{bits_of(type_) // len(source.items)}"
        parts = tuple((item, part) for item in source.items)
        pack = functools.partial(_pack, DTYPES[type_])
        return computing(op, pack, (destination, type_), parts, variant=("pack", part))
    if isinstance(destination, Vector):
        return _unpack(op, type_, destination, source)
    op.formulas.append(Formula(None, (destination, type_), ((source, type_),), None))
    read, write = reader(source, type_), writer(destination, type_)
    return lambda t: write(t, read(t))


def _pack(dtype: np.dtype[Any], *parts: Array) -> Array:
    packed = np.empty(len(parts[0]) * len(parts), parts[0].dtype)
    for index, part in enumerate(parts):
        packed[index :: len(parts)] = part
    return packed.view(dtype)


def _unpack(op: Op, type_: str, destination: Vector, source: Operand) -> Step:
    count = len(destination.items)
    part = f"b{bits_of(type_) // count}"

    def taking(index: int) -> Callable[[Array], Array]:
        return lambda whole: whole.view(DTYPES[part])[index::count].copy()

    steps = [
        computing(op, taking(index), (item, part), ((source, type_),), variant=(index, part))
        for index, item in enumerate(destination.items)
        if not isinstance(item, Sink)
    ]

    def step(t: Threads) -> None:
        for each in steps:
            each(t)

    return step


def _access(op: Op, address: Operand) -> tuple[str, str]:
    """Takes the modifiers of a load or a store, and gives its space and type."""
    op.ignore(ORDERING, *_CACHE_OPERATORS, r"L[12]::\w+", "v[248]")
    space = op.space()
    match address:
        case Address(Symbol(variable)) if space == "param":
            space = variable.space
        case _ if space == "param" and op.instruction.function.return_address:
            space = "local"
    return space, op.type()


def _used_pieces(vector: Operand, type_: str, used_bytes: int = -1) -> list[slice]:
    """The bytes that an access needs, in aligned pieces. A sink needs none.

    To make one wide access of several, LLVM spans the gaps between them, and even the array's end.
    """
    items, element = items_of(vector), DTYPES[type_].itemsize
    if len(items) not in (1, 2, 4, 8):
        raise Unsupported(f"a vector cannot have {len(items)} elements")
    used = [
        bool(used_bytes >> byte & 1) and not isinstance(items[byte // element], Sink)
        for byte in range(element * len(items))
    ]

    def pieces(start: int, size: int) -> list[slice]:
        if all(used[start : start + size]):
            return [slice(start, start + size)]
        half = size // 2
        return pieces(start, half) + pieces(start + half, half) if half else []

    return pieces(0, len(used))


def _require_aligned(addresses: Array, size: int) -> None:
    if (addresses % size).any():
        raise InvalidAccess(f"a {size}-byte access with gaps is not aligned to {size} bytes")


@instruction("ld", "ldu")
def _load(op: Op) -> Step:
    may_spin = bool({"volatile", "relaxed", "acquire"} & {*op.modifiers})
    destination, source = op.operands[:2]
    space, type_ = _access(op, source)
    address, write = address_reader(source, space), bytes_writer(destination, type_)
    size = DTYPES[type_].itemsize * len(items_of(destination))
    pieces = _used_pieces(destination, type_, op.instruction.used_bytes)

    def load_pieces(t: Threads, space: str, addresses: Array, size: int) -> Array:
        _require_aligned(addresses, size)
        data = np.full((len(addresses), size), POISON, np.uint8)
        for piece in pieces:
            data[:, piece] = spaces.load(
                t, space, addresses + piece.start, piece.stop - piece.start
            )
        return data

    load = spaces.load if pieces == [slice(0, size)] else load_pieces

    def step(t: Threads) -> Outcome:
        addresses = address(t)[t.mask.lanes]
        data = load(t, space, addresses, size)
        write(t, data)
        return poll_memory(t, space, addresses, data) if may_spin else None

    return step


@instruction("st")
def _store(op: Op) -> Step:
    destination, source = op.operands[:2]
    space, type_ = _access(op, destination)
    items = tuple(Immediate(0) if isinstance(item, Sink) else item for item in items_of(source))
    address, data = address_reader(destination, space), bytes_reader(Vector(items), type_)
    size, pieces = DTYPES[type_].itemsize * len(items), _used_pieces(source, type_)
    if pieces == [slice(0, size)]:
        return lambda t: spaces.store(t, space, address(t)[t.mask.lanes], data(t))

    def store_pieces(t: Threads) -> None:
        addresses, rows = address(t)[t.mask.lanes], data(t)
        _require_aligned(addresses, size)
        for piece in pieces:
            spaces.store(t, space, addresses + piece.start, rows[:, piece].copy())

    return store_pieces


@instruction("cvta")
def _convert_address(op: Op) -> Step:
    sign = -1 if op.flag("to") else 1
    distance, type_ = np.uint64(sign * memory.WINDOWS[op.space()] % 2**64), op.choice("u64")
    return elementwise(op, lambda address: address + distance, type_, type_)


@instruction("isspacep")
def _is_in_space(op: Op) -> Step:
    space = op.space()
    write, address = writer(op.operands[0], "pred"), reader(op.operands[1], "s64")

    def step(t: Threads) -> None:
        region = address(t) >> memory.REGION_BITS
        if space == "global":
            is_variable = region == memory.WINDOWS["variables"] >> memory.REGION_BITS
            write(t, (region >= memory.FIRST_BUFFER_REGION) | is_variable)
        elif space == "shared":
            write(t, address(t) - memory.WINDOWS[space] >> memory.RANK_SHIFT == t.block.rank)
        else:
            write(t, region == memory.WINDOWS[space] >> memory.REGION_BITS)

    return step


@instruction("mapa")
def _map_address(op: Op) -> Step:
    window, type_ = memory.WINDOWS["shared"] if op.space() == "generic" else 0, op.type()
    write, address = writer(op.operands[0], type_), reader(op.operands[1], type_)
    rank = reader(op.operands[2], "u32")

    def step(t: Threads) -> None:
        ranks, blocks = rank(t), len(t.block.cluster.blocks)
        if (highest := ranks[t.mask.lanes].max()) >= blocks:
            raise InvalidAccess(f"mapa names block {highest} of a cluster that has {blocks}")
        offsets = address(t) & memory.SHARED_OFFSET_MASK
        write(t, (ranks.astype(offsets.dtype) << memory.RANK_SHIFT | offsets) + window)

    return step


@instruction("getctarank")
def _block_rank(op: Op) -> Step:
    op.space()
    return elementwise(op, lambda a: a.astype(np.uint32) >> memory.RANK_SHIFT, "u32", op.type())
