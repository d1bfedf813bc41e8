"""Turns operands into functions that read and write all 128 threads of a warpgroup.

An array that a reader returns, or that a writer gets, must never be changed afterwards.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from mosaic_sim.machine import special_registers
from mosaic_sim.machine.masks import WARPGROUP, Mask, by_value, is_uniform
from mosaic_sim.machine.memory import WINDOWS
from mosaic_sim.machine.spaces import address_of
from mosaic_sim.machine.state import Threads
from mosaic_sim.ptx import syntax
from mosaic_sim.ptx.errors import UndefinedBehavior, Unsupported
from mosaic_sim.ptx.operand_parser import bytes_of
from mosaic_sim.ptx.syntax import Operand
from mosaic_sim.ptx.types import DTYPES, Array, bits_of, container

Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]
_T = TypeVar("_T")
_MOST_RECALLED = 128


def reader(operand: Operand, type_: str) -> Reader:
    """Gives values of `DTYPES[type_]`. A wider register gives its low bits."""
    dtype, bits = DTYPES[type_], bits_of(type_)
    match operand:
        case syntax.Register(slot, width) if width == bits:

            def read(t: Threads) -> Array:
                values = t.registers[slot]
                return values if values.dtype is dtype else values.view(dtype)

            return read
        case syntax.Register(slot, width) if width > bits > 1:
            return lambda t: t.registers[slot].view(dtype)[:: width // bits].copy()
        case syntax.Immediate():
            values = np.frombuffer(bytes_of(operand, type_) * WARPGROUP, dtype)
            return lambda t: values
        case syntax.Negated(predicate) if type_ == "pred":
            positive = reader(predicate, "pred")
            return lambda t: ~positive(t)
        case syntax.Function(address=address):
            return reader(syntax.Immediate(address), type_)
        case syntax.Address(syntax.Register() as base, offset, ()) if dtype.kind in "iu":
            left, right = reader(base, type_), reader(syntax.Immediate(offset), type_)
            return lambda t: left(t) + right(t)
        case syntax.Special(name) if dtype.kind != "V":
            special = special_registers.reader(name)
            return lambda t: np.full(WARPGROUP, special(t)).astype(dtype)
        case syntax.Symbol(variable, offset) if dtype.kind != "V":
            return lambda t: np.full(
                WARPGROUP, _signed(address_of(variable, t.block) + offset)
            ).astype(dtype)
    raise Unsupported(f"cannot read an operand as .{type_}")


def lane_reader(operand: Operand, type_: str) -> Callable[[Threads, int], int]:
    """Like `reader`, for one thread and an integer."""
    read = reader(operand, type_)
    return lambda t, lane: read(t).item(lane)


def writer(operand: Operand, type_: str) -> Writer:
    """Takes values of any dtype as wide as `type_`, and sets only the executing threads.

    A wider register is sign-extended for a signed type, and zero-extended otherwise.
    """
    bits = bits_of(type_)
    match operand:
        case syntax.Sink():
            return lambda t, values: None
        case syntax.Register(slot, width) if width == bits:

            def write(t: Threads, values: Array) -> None:
                if not t.mask.is_full:
                    values = merged(t.mask, values, t.registers[slot])
                t.registers[slot] = values

            return write
        case syntax.Register(_, width) if 64 >= width > bits > 1:
            narrow = DTYPES[type_] if DTYPES[type_].kind == "i" else container(bits)
            write_wide, wide = writer(operand, f"b{width}"), container(width)
            return lambda t, values: write_wide(t, values.view(narrow).astype(wide))
    raise Unsupported(f"cannot write .{type_} to an operand")


def merged(mask: Mask, new: Array, old: Array) -> Array:
    """`new` for the threads of `mask`, and `old` for the others."""
    if new is old:
        return old
    result = old.view(new.dtype).copy()
    result[mask.index] = new[mask.index]
    return result


def items_of(operand: Operand) -> tuple[Operand, ...]:
    """The parts of `{a, b}` or `a|b`. A single operand is its only part."""
    return operand.items if isinstance(operand, syntax.Vector) else (operand,)


def value_and_flag_writers(operand: Operand) -> tuple[Writer, Writer]:
    """For a destination `d` or `d|p`."""
    value, flag, *_ = *items_of(operand), syntax.Sink()
    return writer(value, "b32"), writer(flag, "pred")


def vector_reader(operand: Operand, type_: str) -> Reader:
    """Gives a new array with one row of 128 for each item."""
    items, dtype = items_of(operand), DTYPES[type_]
    if slots := _slots_of(items, type_):
        select = getter(slots)
        return lambda t: joined(select(t.registers), dtype).reshape(-1, WARPGROUP)
    readers = [reader(item, type_) for item in items]
    return lambda t: np.concatenate([read(t) for read in readers]).reshape(-1, WARPGROUP)


def vector_writer(operand: Operand, type_: str) -> Writer:
    """Takes one row of 128 for each item."""
    writers = [writer(item, type_) for item in items_of(operand)]
    slots = _slots_of(items_of(operand), type_)

    def write(t: Threads, rows: Array) -> None:
        rows, registers = np.ascontiguousarray(rows), t.registers
        if slots and t.mask.is_full:
            for slot, row in zip(slots, rows, strict=True):
                registers[slot] = row
        else:
            for write_item, row in zip(writers, rows, strict=True):
                write_item(t, row)

    return write


def getter(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Always gives a sequence, as `itemgetter` does only for several indices or for a slice."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


def joined(registers: Iterable[Any], dtype: np.dtype[Any]) -> Array:
    """The bits of the registers in one array, whichever dtypes they were written with."""
    return np.frombuffer(bytearray().join(registers), dtype)


def _slots_of(items: tuple[Operand, ...], type_: str) -> list[int]:
    """None at all, unless each item is a register of the type's own width."""
    slots = [i.slot for i in items if isinstance(i, syntax.Register) and i.bits == bits_of(type_)]
    return slots if len(slots) == len(items) else []


def bytes_reader(operand: Operand, type_: str) -> Reader:
    """Gives a row of bytes for each executing thread."""
    values = vector_reader(operand, type_)
    return lambda t: values(t).T.take(t.mask.lanes, axis=0).view(np.uint8)


def bytes_writer(operand: Operand, type_: str) -> Writer:
    """The reverse of `bytes_reader`."""
    write = vector_writer(operand, type_)
    return lambda t, data: write(t, spread(t, data).view(DTYPES[type_]).T)


def address_reader(operand: Operand, space: str | None = None) -> Reader:
    """Gives int64 addresses. For the "generic" space, a variable gives its generic address."""
    base, offset, is_narrow = _parts_of_address(operand, space)
    if is_narrow:
        wrapped = np.uint32(offset % 2**32)
        return lambda t: (base(t) + wrapped).astype(np.int64)
    return (lambda t: base(t) + offset) if offset else base


def lane_address_reader(
    operand: Operand, space: str | None = None
) -> Callable[[Threads, int], int]:
    """Like `address_reader`, for one thread."""
    base, offset, is_narrow = _parts_of_address(operand, space)
    return lambda t, lane: _displaced(base(t).item(lane), offset, is_narrow)


def distinct_address_reader(
    operand: Operand, space: str | None = None
) -> Callable[[Threads], list[tuple[int, Mask]]]:
    """Like `address_reader`. Gives each address once, with the executing threads that name it."""
    base, offset, is_narrow = _parts_of_address(operand, space)
    return lambda t: [
        (_displaced(value, offset, is_narrow), mask) for value, mask in by_value(t.mask, base(t))
    ]


def _parts_of_address(operand: Operand, space: str | None) -> tuple[Reader, int, bool]:
    """Its base, its offset, and whether their sum has only 32 bits."""
    if not isinstance(operand, syntax.Address):
        raise Unsupported("expected an address in brackets")
    base, offset = operand.base, operand.offset
    if isinstance(base, syntax.Symbol) and space == "generic":
        offset += WINDOWS[base.variable.space]
    is_narrow = isinstance(base, syntax.Register) and base.bits == 32
    return reader(base, "u32" if is_narrow else "s64"), _signed(offset), is_narrow


def _displaced(base: int, offset: int, is_narrow: bool) -> int:
    return (base + offset) % 2**32 if is_narrow else _signed(base + offset)


def recalled(operands: Sequence[Operand], read: Callable[[Threads], _T]) -> Callable[[Threads], _T]:
    """`read` must depend only on the operands, the executing threads and their block's rank.

    In a long run, registers with the same values are mostly the very same arrays.
    """
    select = getter([*syntax.register_slots(operands)])
    if any(isinstance(operand, syntax.Special) for operand in operands):
        return read
    # The values keep the arrays alive whose ids are in the keys.
    known: dict[tuple[object, ...], tuple[_T, object]] = {}

    def recall(t: Threads) -> _T:
        registers = select(t.registers)
        key = (t.mask, t.block.rank, *map(id, registers))
        if (found := known.get(key)) is None:
            if len(known) == _MOST_RECALLED:
                known.clear()
            found = known[key] = read(t), registers
        return found[0]

    return recall


def constant(operand: Operand) -> int:
    if isinstance(operand, syntax.Immediate) and isinstance(operand.value, int):
        return operand.value
    raise Unsupported("expected an integer constant")


def uniform(values: Array, what: str) -> Any:
    """The one integer or flag in `values`, as a Python scalar. `what` names it in the error."""
    if not is_uniform(values):
        raise UndefinedBehavior(f"{what} must be the same in all threads, but differs")
    return values.item(0)


def spread(t: Threads, values: Array) -> Array:
    """From one value, or row, for each executing thread to one for each of the 128."""
    if t.mask.is_full:
        return values
    everyone = np.zeros((WARPGROUP, *values.shape[1:]), values.dtype)
    everyone[t.mask.lanes] = values
    return everyone


def _signed(offset: int) -> int:
    """Addresses wrap around at 64 bits."""
    return (offset + 2**63) % 2**64 - 2**63
