"""A TMEM buffer has 64 or 128 rows, and columns that fill whole cells.

A 64-row buffer needs a multiple of 16 columns. A type of under 32 bits needs `packed=` or a
layout, and a packed buffer needs a multiple of the elements that one 32-bit cell holds. With an
explicit layout, such as that of scales or sparse metadata, the shape must be whole tiles of it.
Before JAX 0.12.2, the largest member of a union needs a multiple of 4 columns.
"""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware import memory_limits as limits
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import format_shape, round_up
from mosaic_passes.rules.descriptions import TmemBuffer, TmemUnion, UnstatedPacking
from mosaic_passes.rules.rule import JAX, JAX_LIMIT, Condition, Finding, Rule


def _check_buffer(buffer: TmemBuffer) -> Finding | None:
    shape, packing, tile = buffer
    if len(shape) < 2:
        return Finding(
            f"a TMEM buffer needs rows and columns, but the shape is {tuple(shape)}",
            help="give it the shape (128, columns) or (64, columns)",
        )
    finding = check_shape(shape, packing) if packing else None
    return finding or (_check_layout(shape, tile) if tile else None)


def _check_union(union: TmemUnion) -> Finding | None:
    columns, step = union
    if columns % step == 0:
        return None
    return Finding(
        f"a union in TMEM needs a multiple of {step} columns, but this one has {columns}",
        help=f"make its largest member take {round_up(columns, step)} columns",
    )


def check_shape(shape: Sequence[int], packing: int) -> Finding | None:
    """For a buffer whose layout JAX derives from its shape."""
    (rows, columns), (half, full) = shape[-2:], limits.TMEM_ROW_COUNTS
    actual = format_shape(shape)
    if packing > limits.TMEM_MAX_PACKING:
        return Finding(
            f"a packed TMEM buffer holds at most {limits.TMEM_MAX_PACKING} elements in a cell, "
            f"but the {actual} one would hold {packing}",
            help="for sparse metadata, pass layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT instead",
        )
    legal_rows = half if rows <= half else full
    step = limits.TMEM_HALF_COLUMN_STEP if legal_rows == half else packing
    legal = format_shape((legal_rows, round_up(columns, step)))
    if rows > full:
        return Finding(
            f"a TMEM buffer needs {half} or {full} rows, but it is {actual}",
            hint=f"split it into {-(-rows // full)} buffers of {legal}, with one MMA for each",
            limit=f"TMEM has {full} lanes, and {JAX} does not fold further rows into columns",
        )
    if rows != legal_rows:
        needs = f"a TMEM buffer needs {half} or {full} rows"
    elif columns % step:
        kind = f"{half}-row" if rows == half else "packed"
        needs = f"a {kind} TMEM buffer needs a multiple of {step} columns"
    else:
        return None
    return Finding(f"{needs}, but it is {actual}", hint=f"make it {legal}")


def _check_layout(shape: Sequence[int], tile: Sequence[int]) -> Finding | None:
    """For a buffer whose layout repeats `tile`."""
    padded = tuple(map(round_up, shape[-2:], tile))
    if padded == tuple(shape[-2:]):
        return None
    return Finding(
        f"the TMEM buffer's layout needs whole {format_shape(tile)} tiles, but the buffer is "
        f"{format_shape(shape)}",
        help=f"make it {format_shape(padded)}",
    )


def _check_packing(buffer: UnstatedPacking) -> Finding:
    element, bits = buffer
    return Finding(
        f"a TMEM buffer of {element} must say whether a {limits.TMEM_CELL_BITS}-bit cell holds "
        f"{limits.TMEM_CELL_BITS // bits} elements or one",
        help="pass packed=True for an MMA's operand, or packed=False for its accumulator",
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    finding = RULE.check_conditions(op, kernel)
    # Only an MMA's operands are rewritten.
    return finding and dataclasses.replace(
        finding, help=finding.help or finding.hint, is_refused=True
    )


RULE: Rule = Rule(
    "tmem-shape",
    conditions=(
        Condition(TmemBuffer, _check_buffer, ("tmem",)),
        Condition(UnstatedPacking, _check_packing),
        Condition(TmemUnion, _check_union),
    ),
    check=_check,
    help="give the buffer 64 or 128 rows",
    note=JAX_LIMIT,
    fix="fit it to its MMA",
    doc=__doc__,
    follows=("op-not-on-target", "mma-m", "sparse-mma-m", "mma-n", "mma-k"),
)
