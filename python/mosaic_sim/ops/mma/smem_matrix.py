"""Matrices in shared memory, as `wgmma` and `tcgen05` find them through a descriptor.

A matrix is made of 16-byte chunks, which run along K if it is K-major, and otherwise along M or
N. A line holds as many chunks as the swizzle is wide, and eight consecutive lines make a tile.
"""

import functools
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.memory import Memory, Rows
from mosaic_sim.ptx.elements import CHUNK, unpack
from mosaic_sim.ptx.errors import Unsupported
from mosaic_sim.ptx.types import Array

NO_SWIZZLE = CHUNK
_TILE_LINES = 8
# The swizzle pattern changes every 128 bytes, whatever its width.
_PATTERN_SHIFT = 7


class MatrixLayout(NamedTuple):
    """The fields of a descriptor. All but `base_offset` are in bytes."""

    # The offset in the block's shared memory, before swizzling. It may be inside a tile.
    start: int
    leading_offset: int
    stride_offset: int
    # 32, 64, 128 or NO_SWIZZLE.
    swizzle: int
    # Bits 7 to 9 of the address at which the swizzle pattern starts.
    base_offset: int = 0
    # The size of the pieces that the swizzle moves: 16, or 32 with a 128-byte swizzle.
    atom: int = CHUNK


def read_matrix(
    shared: Memory,
    layouts: tuple[MatrixLayout, ...],
    rows: int,
    k: int,
    bits: int,
    is_k_major: bool,
) -> Array:
    """The unsigned codes of an operand: `rows` x `k` from each layout, side by side.

    `rows` is M for A and N for B. `bits` is the room that an element takes: 1, 4, 8, 16 or 32. For
    a sparse A, `k` counts the stored elements. The result need not be contiguous.
    """
    lines, length = (rows, k) if is_k_major else (k, rows)
    chunks = _chunks(layouts, lines, -(-length * bits // (8 * CHUNK)), is_k_major)
    codes = unpack(shared.read_rows(chunks).reshape(len(chunks.indices), -1), bits)
    return codes[:, : k * len(layouts)] if is_k_major else codes[:, :rows].T


@functools.lru_cache(maxsize=1024)
def _chunks(layouts: tuple[MatrixLayout, ...], lines: int, chunks: int, is_k_major: bool) -> Rows:
    tables = [_chunk_offsets(layout, lines, chunks, is_k_major) for layout in layouts]
    return Rows.at(np.hstack(tables) if is_k_major else np.vstack(tables), CHUNK)


def _chunk_offsets(layout: MatrixLayout, lines: int, chunks: int, is_k_major: bool) -> Array:
    """The ISA's canonical layouts, as a table of `lines` x `chunks` offsets."""
    if is_k_major and NO_SWIZZLE < layout.swizzle < chunks * CHUNK:
        raise Unsupported(
            f"the simulator does not model a K-major matrix whose rows of {chunks * CHUNK} bytes "
            f"are wider than its {layout.swizzle}-byte swizzle"
        )
    across_lines, along_line = layout.stride_offset, layout.leading_offset
    if layout.swizzle == NO_SWIZZLE and not is_k_major:
        across_lines, along_line = along_line, across_lines
    # The ISA gives no canonical layout for 32-byte atoms. CuTe's is MN-major, with four lines.
    tile_lines = _TILE_LINES if is_k_major else _TILE_LINES * CHUNK // layout.atom
    tile, line = np.divmod(np.arange(lines)[:, None], tile_lines)
    column, byte = np.divmod(np.arange(chunks) * CHUNK, layout.swizzle)
    plain = layout.start + tile * across_lines + line * layout.swizzle + column * along_line + byte
    phase = ((plain >> _PATTERN_SHIFT) - layout.base_offset) % (layout.swizzle // layout.atom)
    return plain ^ phase * layout.atom
