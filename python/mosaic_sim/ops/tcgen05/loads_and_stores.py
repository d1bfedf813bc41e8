"""`tcgen05.ld` and `tcgen05.st`. Both take effect when they are issued."""

from collections.abc import Callable, Sequence

import numpy as np

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops import operands
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.scalar.warp import float_extremum
from mosaic_sim.ops.tcgen05.fragments import SHAPES, SPLIT_SHAPE, Fragment, access_of
from mosaic_sim.ops.tcgen05.issue import value_by_warp
from mosaic_sim.ptx.syntax import Operand, Sink
from mosaic_sim.ptx.types import DTYPES, Array

_HALF_BITS, _LOW_HALF = 16, 0xFFFF


def _cells(
    op: Op, registers: Operand, address: Operand, split: Sequence[Operand], is_packed: bool
) -> Callable[[Threads], Array]:
    """Takes the shape and the count. Gives the checked cells of the executing threads."""
    op.ignore("sync", "aligned")
    shape, repeats = op.choice(*SHAPES), int(op.choice(*(f"x{2**i}" for i in range(8)))[1:])
    count = SHAPES[shape].registers * repeats
    if len(operands.items_of(registers)) != count or len(split) != (shape == SPLIT_SHAPE):
        raise op.unsupported("its operands do not fit its shape")
    fragment = Fragment(shape, count, is_packed, operands.constant(split[0]) if split else 0)
    read_address = operands.address_reader(address)

    def find(t: Threads) -> Array:
        addresses = value_by_warp(t, read_address(t), "a warp's address in tensor memory")
        access = access_of(fragment, tuple(addresses.items()))
        for run in access.runs:
            t.block.tensor.check(*run, op.name)
        return access.cells

    return find


@instruction("tcgen05.ld", "tcgen05.ld.red", converges=WARP)
def _load(op: Op) -> Step:
    reduce = _reduction(op) if op.name.endswith("red") else None
    registers, *rest = op.operands
    write_reduced = operands.writer(rest.pop(0) if reduce else Sink(), "b32")
    packs = not reduce and op.flag("pack::16b")
    write = operands.vector_writer(registers, "b32" if reduce else op.choice("b32"))
    cells = _cells(op, registers, rest[0], rest[1:], packs)

    def step(t: Threads) -> None:
        values = t.block.tensor.gather(cells(t))
        if packs:
            values = values[0] & _LOW_HALF | values[1] << _HALF_BITS
        rows = operands.spread(t, values.T)
        write(t, rows.T)
        if reduce:
            write_reduced(t, reduce(rows))

    return step


@instruction("tcgen05.st", converges=WARP)
def _store(op: Op) -> Step:
    address, *split, registers = op.operands
    unpacks, read = op.flag("unpack::16b"), operands.vector_reader(registers, op.choice("b32"))
    cells = _cells(op, registers, address, split, unpacks)

    def step(t: Threads) -> None:
        values = read(t) if t.mask.is_full else read(t)[:, t.mask.lanes]
        if unpacks:
            values = np.stack([values & _LOW_HALF, values >> _HALF_BITS])
        t.block.tensor.scatter(cells(t), values)

    return step


def _reduction(op: Op) -> Callable[[Array], Array]:
    """Over each thread's row of bit patterns."""
    if (type_ := op.choice("f32", "u32", "s32")) == "f32":
        extremum = float_extremum(op)
        return lambda rows: extremum(rows.view(np.float32), True)
    pick = np.max if op.choice("min", "max") == "max" else np.min
    return lambda rows: pick(rows.view(DTYPES[type_]), axis=1)
