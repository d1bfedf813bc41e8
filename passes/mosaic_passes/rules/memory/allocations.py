"""The table of buffers that goes with a budget error."""

from collections.abc import Iterable, Sequence

from mosaic_passes.core.diagnostics import Note
from mosaic_passes.rules.descriptions import Allocation

_MAX_ROWS = 12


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
