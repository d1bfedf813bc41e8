"""`tcgen05.ld` and `tcgen05.st`. Both take effect when they are issued."""

from collections.abc import Callable, Sequence

import numpy as np

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import (
    address_reader,
    constant,
    items_of,
    spread,
    vector_reader,
    vector_writer,
    writer,
)
from mosaic_sim.ops.tcgen05.fragments import SHAPES, SPLIT_SHAPE, Fragment, access_of
from mosaic_sim.ops.tcgen05.issue import value_by_warp
from mosaic_sim.ptx.syntax import Operand
from mosaic_sim.ptx.types import DTYPES, Array

_HALF_BITS, _LOW_HALF = 16, 0xFFFF
_SIGNLESS, _CANONICAL_NAN = 0x7FFF_FFFF, 0x7FFF_FFFF


def _cells(
    op: Op, registers: Operand, address: Operand, split: Sequence[Operand], is_packed: bool
) -> Callable[[Threads], Array]:
    """Takes the shape and the count. Gives the checked cells of the executing threads."""
    op.ignore("sync", "aligned")
    shape, repeats = op.choice(*SHAPES), int(op.choice(*(f"x{2**i}" for i in range(8)))[1:])
    count = SHAPES[shape].registers * repeats
    if len(items_of(registers)) != count or len(split) != (shape == SPLIT_SHAPE):
        raise op.unsupported("its operands do not fit its shape")
    fragment = Fragment(shape, count, is_packed, constant(split[0]) if split else 0)
    read_address = address_reader(address)

    def find(t: Threads) -> Array:
        addresses = value_by_warp(t, read_address(t), "a warp's address in tensor memory")
        access = access_of(fragment, tuple(addresses.items()))
        for run in access.runs:
            t.block.tensor.check(*run, op.name)
        return access.cells

    return find


@instruction("tcgen05.ld", converges=WARP)
def _load(op: Op) -> Step:
    registers, address, *split = op.operands
    packs, write = op.flag("pack::16b"), vector_writer(registers, op.choice("b32"))
    cells = _cells(op, registers, address, split, packs)

    def step(t: Threads) -> None:
        values = t.block.tensor.gather(cells(t))
        if packs:
            values = values[0] & _LOW_HALF | values[1] << _HALF_BITS
        write(t, spread(t, values.T).T)

    return step


@instruction("tcgen05.st", converges=WARP)
def _store(op: Op) -> Step:
    address, *split, registers = op.operands
    unpacks, read = op.flag("unpack::16b"), vector_reader(registers, op.choice("b32"))
    cells = _cells(op, registers, address, split, unpacks)

    def step(t: Threads) -> None:
        values = read(t) if t.mask.is_full else read(t)[:, t.mask.lanes]
        if unpacks:
            values = np.stack([values & _LOW_HALF, values >> _HALF_BITS])
        t.block.tensor.scatter(cells(t), values)

    return step


@instruction("tcgen05.ld.red", converges=WARP)
def _load_and_reduce(op: Op) -> Step:
    registers, result, address, *split = op.operands
    write, write_result = vector_writer(registers, "b32"), writer(result, "b32")
    reduce, cells = _reduction(op), _cells(op, registers, address, split, is_packed=False)

    def step(t: Threads) -> None:
        values = spread(t, t.block.tensor.gather(cells(t)).T).T
        write(t, values)
        write_result(t, reduce(values))

    return step


def _reduction(op: Op) -> Callable[[Array], Array]:
    """Over the first axis of bit patterns. Floats compare as they do in `min` and `max`."""
    is_max, type_ = op.choice("min", "max") == "max", op.choice("f32", "u32", "s32")
    extreme = np.maximum if is_max else np.minimum
    if type_ != "f32":
        return lambda cells: extreme.reduce(cells.view(DTYPES[type_]))
    drops_sign, keeps_nan = op.flag("abs"), op.flag("NaN")
    neutral = np.iinfo(np.int32).min if is_max else np.iinfo(np.int32).max

    def reduce(cells: Array) -> Array:
        bits = (cells & _SIGNLESS if drops_sign else cells).view(np.int32)
        is_nan = np.isnan(bits.view(np.float32))
        best = _ordered(extreme.reduce(_ordered(bits), where=~is_nan, initial=neutral))
        gives_nan = is_nan.any(axis=0) if keeps_nan else is_nan.all(axis=0)
        return np.where(gives_nan, _CANONICAL_NAN, best)

    return reduce


def _ordered(bits: Array) -> Array:
    """Between floats' bits and integers that sort as the floats do, with -0 below +0."""
    return np.where(bits < 0, bits ^ _SIGNLESS, bits)
