"""What one block of a compiled kernel needs, beside what its target has."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Literal

from mosaic_passes import Target
from mosaic_passes.core.diagnostics import printable
from mosaic_passes.ir.ops import format_shape

Space = Literal["smem", "tmem"]
Kind = Literal["buffer", "union", "barrier", "staging", "reduction", "tmem-address"]

_MAX_REGISTERS = 255
# An SM deals its warps out to four partitions, and each gives them registers eight at a time.
_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_STEP = 4, 16384, 8
_WARP_THREADS = 32


@dataclasses.dataclass(frozen=True)
class MemoryBuffer:
    """`offset` and `size` count bytes of SMEM, or columns of TMEM."""

    space: Space
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    offset: int
    size: int
    file: str | None = None
    line: int | None = None
    column: int | None = None
    # Of a union. They lie within its `size`.
    members: tuple["MemoryBuffer", ...] = ()

    @property
    def end(self) -> int:
        return self.offset + self.size

    def overlaps(self, other: "MemoryBuffer") -> bool:
        return self.space == other.space and self.offset < other.end and other.offset < self.end


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most that a block of this kernel may have on its target."""

    registers: int
    smem_bytes: int
    tmem_columns: int

    @classmethod
    def of(cls, target: Target, threads: int | None) -> "Limits":
        warps = -(-(threads or 1) // (_WARP_THREADS * _PARTITIONS))
        share = _PARTITION_REGISTERS // (warps * _WARP_THREADS)
        registers = min(share - share % _REGISTER_STEP, _MAX_REGISTERS)
        return cls(registers, target.smem_bytes, target.tmem_columns)


@dataclasses.dataclass(frozen=True)
class Advisory:
    """What ptxas has to say about code that it accepts. `code` is such as "C7510"."""

    code: str | None
    message: str

    def __str__(self) -> str:
        return self.message + (f" [{self.code}]" if self.code else "")


@dataclasses.dataclass(frozen=True)
class Resources:
    """What one block needs. Registers and spills are per thread, as ptxas reports them."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    smem_bytes: int
    tmem_columns: int
    stack_bytes: int = 0
    threads: int | None = None
    arch: str | None = None
    limits: Limits | None = None
    advisories: tuple[Advisory, ...] = ()
    # None if the IR names no buffers.
    buffers: tuple[MemoryBuffer, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def spill_bytes(self) -> int:
        """The larger of the stores and the loads."""
        return max(self.spill_store_bytes, self.spill_load_bytes)

    def occupied(self, space: Space) -> int | None:
        """The bytes or columns that hold a buffer. What several share counts once."""
        if self.buffers is None:
            return None
        total = end = 0
        for buffer in sorted(self._buffers_in(space), key=lambda buffer: buffer.offset):
            total += max(0, buffer.end - max(buffer.offset, end))
            end = max(end, buffer.end)
        return total

    def to_json(self, **extra: object) -> str:
        """One line, with every field and `extra`."""
        return json.dumps(extra | dataclasses.asdict(self))

    def __str__(self) -> str:
        registers, smem, tmem = dataclasses.astuple(self.limits) if self.limits else [None] * 3
        block = f", in a block of {self.threads} threads" if self.threads else ""
        lines = [
            f"registers: {_share(self.registers, registers, 'per thread')}{block}",
            f"spills: {self.spill_store_bytes:,} bytes stored, {self.spill_load_bytes:,} loaded",
            *([f"stack: {self.stack_bytes:,} bytes"] if self.stack_bytes else []),
            f"SMEM: {_share(self.smem_bytes, smem, 'bytes')}",
            *self._table("smem", self.smem_bytes),
        ]
        if self.tmem_columns or tmem:
            lines.append(f"TMEM: {_share(self.tmem_columns, tmem, 'columns')}")
            lines += self._table("tmem", self.tmem_columns)
        lines += [f"advisory: {advisory}" for advisory in self.advisories]
        return "\n".join(printable(line).replace("\n", r"\n") for line in lines)

    def _buffers_in(self, space: Space) -> list[MemoryBuffer]:
        return [buffer for buffer in self.buffers or () if buffer.space == space]

    def _table(self, space: Space, total: int) -> list[str]:
        if not total:
            return []
        if (occupied := self.occupied(space)) is None:
            return ["  no list of buffers: the IR of a Lane or a lowered kernel names none"]
        rows = [("offset", "size", "", ""), *_rows(self._buffers_in(space))]
        if total > occupied:
            rows.append(("", f"{total - occupied:,}", "padding and unused", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            f"  {offset:>{widths[0]}}  {size:>{widths[1]}}  {what:{widths[2]}}  {where}".rstrip()
            for offset, size, what, where in rows
        ]


def _share(used: int, limit: int | None, unit: str) -> str:
    return f"{used:,} of {limit:,} {unit} ({used / limit:.0%})" if limit else f"{used:,} {unit}"


def _rows(buffers: list[MemoryBuffer]) -> Iterator[tuple[str, str, str, str]]:
    """A size stands in brackets if an earlier row has counted some of it."""
    for index, buffer in enumerate(buffers):
        yield _row(buffer, buffers[:index], "")
        yield from (_row(member, [buffer], "  ") for member in buffer.members)


def _row(
    buffer: MemoryBuffer, earlier: Iterable[MemoryBuffer], indent: str
) -> tuple[str, str, str, str]:
    size = f"({buffer.size:,})" if any(map(buffer.overlaps, earlier)) else f"{buffer.size:,}"
    where = ":".join(str(part) for part in (buffer.file, buffer.line) if part)
    return f"{buffer.offset:,}", size, indent + _description(buffer), where


def _description(buffer: MemoryBuffer) -> str:
    typed = f"{format_shape(buffer.shape)} {buffer.dtype}".strip()
    return {
        "buffer": typed,
        "union": "union",
        "barrier": "barrier" if buffer.shape == (1,) else f"{format_shape(buffer.shape)} barriers",
        "staging": f"{typed}, staging for a rewrite",
        "reduction": "scratch of a reduction",
        "tmem-address": "address of TMEM",
    }[buffer.kind]
