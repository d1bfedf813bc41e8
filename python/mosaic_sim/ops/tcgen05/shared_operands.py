"""Shared-memory descriptors, and the matrices that they point to."""

from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.memory import Memory
from mosaic_sim.ops.mma.smem_matrix import NO_SWIZZLE, MatrixLayout, read_matrix
from mosaic_sim.ptx.elements import CHUNK
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

# By bits 61 to 63: the width of the swizzle, and of the pieces that it moves.
_SWIZZLES = {0: (NO_SWIZZLE, CHUNK), 1: (128, 32), 2: (128, CHUNK), 4: (64, CHUNK), 6: (32, CHUNK)}
# The ISA also wants bit 46 set, but JAX leaves it clear.
WITH_LONG_K = ("sm_103a", "sm_107a")
_MUST_BE_ZERO = 0b11 << 47 | 0xFF << 53


def field(descriptor: int, first: int, bits: int = 1) -> int:
    return descriptor >> first & (1 << bits) - 1


class SharedOperand(NamedTuple):
    layout: MatrixLayout
    # Whether the leading offset is the address at which rows go on after the end of their line.
    wraps: bool


def read_operand(
    shared: Memory, parts: list[SharedOperand], rows: int, k: int, bits: int, is_k_major: bool
) -> Array:
    """As `read_matrix`."""
    if not any(part.wraps for part in parts):
        return read_matrix(shared, tuple(p.layout for p in parts), rows, k, bits, is_k_major)
    pieces = [piece for part in parts for piece in _unwrapped(part, k, bits)]
    return np.hstack([read_matrix(shared, (at,), rows, n, bits, is_k_major) for at, n in pieces])


def _unwrapped(operand: SharedOperand, k: int, bits: int) -> list[tuple[MatrixLayout, int]]:
    """Each piece with its share of K."""
    layout = operand.layout
    in_line = (layout.swizzle - layout.start % layout.swizzle) * 8 // bits
    if not operand.wraps or k <= in_line:
        return [(layout, k)]
    return [(layout, in_line), (layout._replace(start=layout.leading_offset), k - in_line)]


def shared_operand(descriptor: int, target: str) -> SharedOperand:
    name, mode = f"the matrix descriptor {descriptor:#018x}", field(descriptor, 61, 3)
    if mode not in _SWIZZLES:
        raise UndefinedBehavior(f"{name} has swizzle mode {mode}, not one of {list(_SWIZZLES)}")
    if stray := descriptor & _MUST_BE_ZERO:
        raise UndefinedBehavior(f"{name} must have 0 in bit {stray.bit_length() - 1}")
    start, leading, stride = (field(descriptor, first, 14) * CHUNK for first in (0, 16, 32))
    swizzle, atom = _SWIZZLES[mode]
    base_offset, wraps = field(descriptor, 49, 3), bool(field(descriptor, 52))
    if wraps and (target in WITH_LONG_K, swizzle, atom, base_offset) != (True, 128, CHUNK, 0):
        raise UndefinedBehavior(
            f"{name} has an absolute leading address, which needs sm_103a or sm_107a, "
            "a 128-byte swizzle of 16-byte atoms and no base offset"
        )
    return SharedOperand(MatrixLayout(start, leading, stride, swizzle, base_offset, atom), wraps)
