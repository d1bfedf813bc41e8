"""Where the work of simulated kernels goes: counts for each Python line."""

import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mosaic_passes.core.diagnostics import Position, printable
from mosaic_passes.core.source_lines import source_line

_HEADINGS = (
    ("", "", "Bank", "GMEM", "GMEM", "MMA", ""),
    ("Line", "Instructions", "conflicts", "read", "written", "FLOPs", "Padding"),
)
_LONGEST_SOURCE = 60
# Kernels end on XLA's threads. A lock in each profile would keep it from being pickled.
_adding = threading.Lock()


@dataclasses.dataclass(frozen=True)
class LineCounts:
    """`file` and `line` are None for the code that belongs to no line, and for a total."""

    file: str | None = None
    line: int | None = None
    # PTX instructions, once for each warp.
    instructions: int = 0
    bank_conflicts: int = 0
    gmem_bytes_read: int = 0
    gmem_bytes_written: int = 0
    mma_flops: int = 0
    # The part of `mma_flops` that the rewrites have added.
    padding_flops: int = 0

    @property
    def padding_share(self) -> float:
        return self.padding_flops / self.mma_flops if self.mma_flops else 0.0

    @property
    def source(self) -> str:
        return source_line(self.file, self.line).strip()


_COUNTS = [field.name for field in dataclasses.fields(LineCounts) if field.type is int]


def _sum(
    lines: Sequence[LineCounts], file: str | None = None, line: int | None = None
) -> LineCounts:
    return LineCounts(file, line, *(sum(getattr(x, name) for x in lines) for name in _COUNTS))


def _by_line(counts: Iterable[LineCounts]) -> tuple[LineCounts, ...]:
    groups: dict[tuple[str | None, int | None], list[LineCounts]] = {}
    for each in counts:
        groups.setdefault((each.file, each.line), []).append(each)
    lines = (_sum(group, *place) for place, group in groups.items())
    return tuple(sorted(lines, key=lambda x: (x.file is None, x.file, x.line or 0)))


@dataclasses.dataclass(frozen=True)
class KernelProfile:
    name: str
    calls: int
    # In the order of the source, summed over all blocks and calls.
    lines: tuple[LineCounts, ...] = dataclasses.field(repr=False)

    @property
    def total(self) -> LineCounts:
        return _sum(self.lines)


class Profile:
    """Give one to `simulate` or `SimulatedGpu`, and each kernel that runs adds its counts."""

    def __init__(self) -> None:
        # Many kernels have the same name.
        self._kernels: dict[tuple[str, Position], KernelProfile] = {}

    @property
    def kernels(self) -> list[KernelProfile]:
        """In the order of their first calls."""
        return list(self._kernels.values())

    @property
    def lines(self) -> tuple[LineCounts, ...]:
        """Summed over the kernels."""
        return _by_line(line for kernel in self.kernels for line in kernel.lines)

    @property
    def total(self) -> LineCounts:
        return _sum(self.lines)

    def add(self, other: "Profile") -> None:
        """Adds the counts of `other`, such as one from another process."""
        for (name, where), kernel in list(other._kernels.items()):
            self._add_calls(name, where, kernel.calls, kernel.lines)

    def _add_calls(
        self, name: str, where: Position, calls: int, counts: Iterable[LineCounts]
    ) -> None:
        with _adding:
            before = self._kernels.get((name, where), KernelProfile(name, 0, ()))
            lines = _by_line([*before.lines, *counts])
            self._kernels[name, where] = KernelProfile(name, before.calls + calls, lines)

    def to_records(self) -> list[dict[str, Any]]:
        """One for each line of each kernel, as `pandas.DataFrame` takes them."""
        return [
            {"kernel": kernel.name, **dataclasses.asdict(line)}
            | {"padding_share": line.padding_share, "source": line.source}
            for kernel in self.kernels
            for line in kernel.lines
        ]

    def __str__(self) -> str:
        tables = ("\n".join(_table(kernel)) for kernel in self.kernels)
        return "\n\n".join(tables) or "No kernel has run in the simulator."

    __repr__ = __str__


def one_call(name: str, where: Position, counts: Iterable[LineCounts]) -> Profile:
    """`counts` may name a line many times."""
    profile = Profile()
    profile._add_calls(name, where, 1, counts)
    return profile


def _table(kernel: KernelProfile) -> Iterator[str]:
    labels = _short_names({line.file for line in kernel.lines if line.file})
    rows: list[tuple[str, ...]] = [(*cells, "") for cells in _HEADINGS]
    for line in kernel.lines:
        label = f"{labels[line.file]}:{line.line}" if line.file else "no line"
        rows.append((printable(label), *_cells(line), printable(_shortened(line.source))))
    rows.append(("total", *_cells(kernel.total), ""))
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    yield f"Kernel {printable(kernel.name)}, {kernel.calls:,} call{'s' * (kernel.calls != 1)}"
    for label, *cells, source in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths), source]).rstrip()


def _cells(line: LineCounts) -> list[str]:
    counts = [getattr(line, name) for name in _COUNTS if name != "padding_flops"]
    # Rounding must not say that all is padding, or nothing.
    share = min(max(line.padding_share, 0.01), 0.99) if line.padding_flops else 0
    return [*(f"{n:,}" if n else "." for n in counts), f"{share:.0%}" if line.mma_flops else "."]


def _short_names(files: set[str]) -> dict[str, str]:
    """Without the folder, unless that tells two apart."""
    names = {file: os.path.basename(file) for file in files}
    return names if len(set(names.values())) == len(files) else {file: file for file in files}


def _shortened(source: str) -> str:
    return source if len(source) <= _LONGEST_SOURCE else f"{source[: _LONGEST_SOURCE - 3]}..."
