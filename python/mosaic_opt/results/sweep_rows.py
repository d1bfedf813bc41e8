"""What a sweep has found for each configuration, as a table and as records."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex, overload

from mosaic_opt.results.report import Report
from mosaic_opt.results.resources import Resources
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import printable

_SEVERITIES = ("error", "warning", "remark")
# Fields of `Resources`, with their headings in the table.
_FIGURES = {
    "registers": "registers",
    "spill_bytes": "spills",
    "smem_bytes": "SMEM",
    "tmem_columns": "TMEM",
}
_RESULTS = ("ok", "verdict", "rule", "message", "kernels", *_FIGURES)
_WIDEST_CELL = 60


@dataclasses.dataclass(frozen=True)
class SweepRow(Report):
    """What `check` reports for one configuration, with what its kernels need."""

    config: Any
    # One for each kernel, if the row is ok.
    kernel_resources: tuple[Resources, ...] = dataclasses.field(default=(), repr=False)

    @property
    def resources(self) -> Resources | None:
        """Of several kernels, the most that any needs of each. None if nothing has compiled."""
        kernels = self.kernel_resources
        if len(kernels) < 2:
            return kernels[0] if kernels else None
        return Resources(
            registers=max(each.registers for each in kernels),
            spill_store_bytes=max(each.spill_store_bytes for each in kernels),
            spill_load_bytes=max(each.spill_load_bytes for each in kernels),
            smem_bytes=max(each.smem_bytes for each in kernels),
            tmem_columns=max(each.tmem_columns for each in kernels),
            stack_bytes=max(each.stack_bytes for each in kernels),
            arch=kernels[0].arch,
            advisories=tuple(advisory for each in kernels for advisory in each.advisories),
        )

    @property
    def verdict(self) -> str:
        """One of "ok", "rewritten" and "error"."""
        if not self.ok:
            return "error"
        return "rewritten" if any(d.severity == "remark" for d in self.diagnostics) else "ok"

    @property
    def rule(self) -> str | None:
        """That of the first error, or else of the first warning or remark."""
        gravest = self._gravest()
        return gravest.rule if gravest else None

    def __str__(self) -> str:
        config = ", ".join(f"{name}={_cell(value)}" for name, value in _columns(self.config))
        return f"{config}: {self.verdict}\n{self.format()}".rstrip()

    def _gravest(self) -> Diagnostic | None:
        return min(self.diagnostics, key=lambda d: _SEVERITIES.index(d.severity), default=None)

    def _results(self) -> dict[str, Any]:
        gravest, resources = self._gravest(), self.resources
        message = gravest.message if gravest else None
        figures = (getattr(resources, name, None) for name in _FIGURES)
        values = self.ok, self.verdict, self.rule, message, len(self.kernel_resources), *figures
        return dict(zip(_RESULTS, values, strict=True))


def _leanest_first(row: SweepRow) -> tuple[int, ...]:
    used = row.resources
    assert used
    return used.spill_bytes, used.registers, used.smem_bytes, used.tmem_columns


class SweepRows(list[SweepRow]):
    """A list that prints as a table."""

    def ranked(self, key: Callable[[SweepRow], Any] = _leanest_first) -> "SweepRows":
        """The rows that have resources, sorted by `key`.

        By default the fewest spills come first, and then the fewest registers, SMEM and TMEM.
        """
        return SweepRows(sorted((row for row in self if row.kernel_resources), key=key))

    def to_records(self) -> list[dict[str, Any]]:
        """A flat dictionary for each row, as `pandas.DataFrame` takes them."""
        configs = self._config_columns()
        return [
            {name: values[index] for name, values in configs.items()} | row._results()
            for index, row in enumerate(self)
        ]

    @overload
    def __getitem__(self, index: SupportsIndex) -> SweepRow: ...
    @overload
    def __getitem__(self, index: slice) -> "SweepRows": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "SweepRow | SweepRows":
        if isinstance(index, slice):
            return SweepRows(super().__getitem__(index))
        return super().__getitem__(index)

    def __repr__(self) -> str:
        if not self:
            return "no configurations"
        configs = {name: [*map(_cell, values)] for name, values in self._config_columns().items()}
        # A configuration may have more fields than a terminal has room for, and vary few.
        shared = {name: cells[0] for name, cells in configs.items() if len(set(cells)) == 1}
        shared = shared if len(shared) < len(configs) else {}
        results = [row._results() for row in self]
        columns = [
            *(_aligned(name, cells, "<") for name, cells in configs.items() if name not in shared),
            *(
                _aligned(name, [r[name] or "" for r in results], "<")
                for name in ("verdict", "rule")
            ),
            *(
                _aligned(heading, ["" if r[name] is None else f"{r[name]:,}" for r in results], ">")
                for name, heading in _FIGURES.items()
            ),
        ]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        if shared:
            lines.append("in every row: " + ", ".join(map("=".join, shared.items())))
        return "\n".join([*lines, f"{sum(row.ok for row in self)} of {len(self)} ok"])

    def _config_columns(self) -> dict[str, list[Any]]:
        """A configuration that lacks a field of another has None there."""
        configs = [dict(_columns(row.config)) for row in self]
        names = dict.fromkeys(name for config in configs for name in config)
        return {
            f"config.{name}" if name in _RESULTS else name: [each.get(name) for each in configs]
            for name in names
        }


def _columns(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The fields of a field are named as in `tile.m`."""
    if fields := _fields(config):
        for name, value in fields.items():
            yield from _columns(value, (*path, _cell(name)))
    else:
        yield ".".join(path) or "config", config


def _fields(value: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return value if isinstance(value, Mapping) else {}


def _cell(value: Any) -> str:
    # A class or a function, such as `jnp.float16`, goes by its name.
    text = value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", None)
    return printable(" ".join(str(text or value).split()))


def _aligned(heading: str, cells: list[str], side: str) -> list[str]:
    cells = [c if len(c) <= _WIDEST_CELL else f"{c[: _WIDEST_CELL - 3]}..." for c in cells]
    width = max(map(len, [heading, *cells]))
    return [f"{cell:{side}{width}}" for cell in (heading, *cells)]
