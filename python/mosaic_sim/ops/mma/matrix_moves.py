"""`ldmatrix`, `stmatrix` and `movmatrix`.

A warp moves rows of 16 bytes, and its thread `i` gives the address of row `i`.
"""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.masks import WARP, WARPS
from mosaic_sim.machine.memory import WINDOWS
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.mma.fragments import QUAD, TILE_ROWS, Fragments, require_whole
from mosaic_sim.ops.operands import address_reader, items_of, vector_reader, vector_writer
from mosaic_sim.ptx.elements import PADDED_BITS, unpad
from mosaic_sim.ptx.syntax import Operand
from mosaic_sim.ptx.types import Array

_ROW_BYTES, _REGISTER_BYTES = 16, 4


@instruction("ldmatrix", converges=WARP)
def _load_matrices(op: Op) -> Step:
    destination, source = op.operands
    fragments = _take_layout(op, destination, ("m8n8", "m8n16", "m16n16"))
    packed_bits = PADDED_BITS[op.choice(*PADDED_BITS)] if op.flag("b8x16") else None
    addresses = _row_addresses(op, source, fragments)
    write = vector_writer(destination, "b32")

    def step(t: Threads) -> None:
        rows = spaces.load(t, "shared", addresses(t), _ROW_BYTES)
        if packed_bits:
            rows = unpad(rows, packed_bits)
        if not t.mask.is_full:
            present, rows = rows, np.zeros(fragments.matrix_order.shape, np.uint8)
            rows[list(t.mask.warps)] = present.reshape(-1, *rows.shape[1:])
        write(t, fragments.to_registers(rows).view(np.uint32))

    return step


@instruction("stmatrix", converges=WARP)
def _store_matrices(op: Op) -> Step:
    destination, source = op.operands
    fragments = _take_layout(op, source, ("m8n8", "m16n8"))
    addresses, read = _row_addresses(op, destination, fragments), vector_reader(source, "b32")

    def step(t: Threads) -> None:
        rows = fragments.to_matrices(read(t).view(np.uint8))
        if not t.mask.is_full:
            rows = rows[list(t.mask.warps)]
        spaces.store(t, "shared", addresses(t), rows.reshape(-1, _ROW_BYTES))

    return step


@instruction("movmatrix.sync.aligned.m8n8.trans.b16", converges=WARP)
def _transpose_matrix(op: Op) -> Step:
    destination, source = op.operands
    write, read = vector_writer(destination, "b32"), vector_reader(source, "b32")
    plain, transposed = _byte_fragments("m8n8", 1, False), _byte_fragments("m8n8", 1, True)

    def step(t: Threads) -> None:
        require_whole(t, "movmatrix")
        rows = plain.to_matrices(read(t).view(np.uint8))
        write(t, transposed.to_registers(rows).view(np.uint32))

    return step


def _take_layout(op: Op, registers: Operand, shapes: tuple[str, ...]) -> Fragments:
    op.ignore("sync", "aligned")
    shape, is_transposed = op.choice(*shapes), op.flag("trans")
    op.option("b16" if shape == "m8n8" else "b8")
    count = int(op.choice("x1", "x2", "x4")[1:]) * (2 if shape == "m16n16" else 1)
    if count != len(items_of(registers)):
        raise op.unsupported(f"it needs {count} registers")
    if shape != "m8n8" and is_transposed != shape.startswith("m16"):
        raise op.unsupported()
    return _byte_fragments(shape, count, is_transposed)


@functools.cache
def _byte_fragments(shape: str, registers: int, is_transposed: bool) -> Fragments:
    """The ISA shows the transposed 8-bit shapes only in figures; these follow CuTe's traits."""
    register, warp, group, member, byte = np.indices(
        (registers, WARPS, TILE_ROWS, QUAD, _REGISTER_BYTES)
    )
    if not is_transposed:
        row, column = 8 * register + group, 4 * member + byte
    elif shape == "m8n8":
        row, column = 8 * register + 2 * member + byte // 2, 2 * group + byte % 2
    elif shape == "m16n8":
        row, column = 8 * register + 2 * member + byte % 2, group + 8 * (byte // 2)
    else:
        row, column = 16 * (register // 2) + 4 * member + byte, group + 8 * (register % 2)
    order = np.empty((WARPS, TILE_ROWS * registers, _ROW_BYTES), np.intp)
    order[warp, row, column] = np.arange(order.size).reshape(row.shape)
    return Fragments.at(order, _REGISTER_BYTES)


def _row_addresses(op: Op, operand: Operand, fragments: Fragments) -> Callable[[Threads], Array]:
    """Gives the shared addresses of all rows. What the remaining threads hold does not matter."""
    space, rows = op.space(), fragments.matrix_order.shape[1]
    if space not in ("shared", "generic"):
        raise op.unsupported()
    address = address_reader(operand, space)
    window = WINDOWS["shared"] if space == "generic" else 0

    def read(t: Threads) -> Array:
        require_whole(t, op.name)
        return address(t)[t.mask.lanes.reshape(-1, WARP)[:, :rows].ravel()] - window

    return read
