"""The table of buffers that goes with a budget error."""

import dataclasses
from collections.abc import Iterable, Sequence

from mosaic_passes.core.diagnostics import Note, Position, position_of
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.ops import format_shape

_MAX_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Allocation:
    # Such as "128x64 f16".
    description: str
    # Bytes of SMEM, or columns of TMEM.
    size: int
    where: Position

    @classmethod
    def of(cls, buffer: Buffer) -> "Allocation":
        description = f"{format_shape(buffer.type.shape)} {buffer.type.element_type}"
        return cls(description, buffer.footprint, position_of(buffer.slices[0].location))


def largest_first(allocations: Iterable[Allocation]) -> list[Allocation]:
    return sorted(allocations, key=lambda allocation: -allocation.size)


def table(allocations: Sequence[Allocation], needed: int, unit: str, rest: str) -> tuple[Note, ...]:
    """One note per buffer. `rest` names what takes the space that the buffers leave."""
    if not allocations:
        return ()
    ordered = largest_first(allocations)
    notes = [Note(f"{a.size:,} {unit}: {a.description}", *a.where) for a in ordered[:_MAX_ROWS]]
    if others := ordered[_MAX_ROWS:]:
        notes.append(Note(f"{sum(a.size for a in others):,} {unit}: {len(others)} more buffers"))
    remainder = needed - sum(a.size for a in ordered)
    if remainder > 0:
        notes.append(Note(f"{remainder:,} {unit}: {rest}"))
    elif remainder < 0:
        notes.append(Note("some of these buffers share memory"))
    return tuple(notes)
