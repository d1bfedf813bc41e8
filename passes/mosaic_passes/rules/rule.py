"""What every rule consists of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from jaxlib.mlir import ir

from mosaic_passes.core import releases
from mosaic_passes.core.diagnostics import Diagnostic, Note, Position, Severity, position_of
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rules.ir_reader import READERS, buffers_of

_Description = TypeVar("_Description")

HARDWARE_LIMIT = "this is a limit of the hardware"
JAX = f"JAX {releases.INSTALLED}"
JAX_LIMIT = f"this is a limit of {JAX}"


@dataclasses.dataclass(frozen=True)
class Finding:
    message: str
    # Replaces the rule's general help.
    help: str | None = None
    # Replaces the rule's note on who sets the limit.
    limit: str | None = None
    # The buffers at fault. Each gets a note at its allocation.
    buffers: tuple[Buffer, ...] = ()
    notes: tuple[Note, ...] = ()
    # Like `help`, but for a fault that the rule's rewrite may fix as well.
    hint: str | None = None
    # Whether JAX has refused this already, and was only made to go on.
    is_refused: bool = False
    # Whether it would outlast the errors that its rule follows, and so is reported beside them.
    is_a_cause: bool = False
    # Whether the rules that follow this one still speak of faults of their own.
    stands_alone: bool = False

    def about(self, *buffers: Buffer) -> "Finding":
        return dataclasses.replace(self, buffers=buffers)


@dataclasses.dataclass(frozen=True)
class Condition(Generic[_Description]):
    """What a rule asks of one kind of description, wherever that was read."""

    kind: type[_Description]
    check: Callable[[_Description], Finding | None]
    # The operands at fault, by their roles in `buffers_of`.
    blames: tuple[str, ...] = ()


def _no_ops(kernel: Kernel) -> list[ir.Operation]:
    return []


def _no_finding(op: ir.Operation, kernel: Kernel) -> Finding | None:
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """`candidates` and `check` follow from `conditions`, unless the rule needs more of the IR."""

    name: str
    # The ops to check, most telling first.
    candidates: Callable[[Kernel], list[ir.Operation]] = _no_ops
    check: Callable[[ir.Operation, Kernel], Finding | None] = _no_finding
    # What the author can do.
    help: str = ""
    # Who sets the limit.
    note: str | None = None
    # What a rewrite can do, as in "let --mosaic-legalize pad it".
    fix: str | None = None
    once_per_kernel: bool = False
    severity: Severity = "error"
    # The entry in the rule reference, in Markdown. Its first paragraph is the summary.
    doc: str | None = None
    # Rules whose error on the same op or buffer is the cause of this one's, and replaces it.
    follows: tuple[str, ...] = ()
    # Whether the dialect's C++ verifier may refuse the op for the same reason.
    checked_natively: bool = False
    # Whether the canonicalizer may replace the op by one that is just as wrong.
    outlives_folding: bool = False
    conditions: tuple[Condition[Any], ...] = ()

    def __post_init__(self) -> None:
        if self.conditions and self.candidates is _no_ops:
            object.__setattr__(self, "candidates", self._described_ops)
        if self.conditions and self.check is _no_finding:
            object.__setattr__(self, "check", self.check_conditions)

    def _described_ops(self, kernel: Kernel) -> list[ir.Operation]:
        return kernel.ops(*self._described_names)

    @functools.cached_property
    def _described_names(self) -> list[str]:
        readers = (READERS[c.kind] for c in self.conditions if c.kind in READERS)
        return list(dict.fromkeys(name for reader in readers for name in reader.op_names))

    def check_conditions(self, op: ir.Operation, kernel: Kernel) -> Finding | None:
        for condition in self.conditions:
            reader = READERS.get(condition.kind)
            description = reader and op.name in reader.op_names and reader.read(op, kernel)
            if description and (finding := condition.check(description)):
                return finding.about(*buffers_of(op, kernel, condition.blames))
        return None

    def blames_hardware(self, finding: Finding) -> bool:
        return (finding.limit or self.note or "").startswith(HARDWARE_LIMIT)

    def diagnose(
        self, finding: Finding, where: Position, declined: str | None = None
    ) -> Diagnostic:
        """The diagnostic for `finding`. `declined` is why the rewrite left it alone."""
        message, help_ = finding.message, finding.help or finding.hint or self.help
        if declined:
            message += f"; cannot {self.fix}: {declined}"
        notes = [*_allocation_notes(finding.buffers), *finding.notes]
        if limit := finding.limit or self.note:
            notes.append(Note(limit))
        return Diagnostic(self.name, self.severity, message, *where, help=help_, notes=tuple(notes))


def is_limit_of_jax(diagnostic: Diagnostic) -> bool:
    """Whether its note blames JAX, so that another release may accept the kernel."""
    return any(note.message.startswith(JAX_LIMIT) for note in diagnostic.notes)


def _allocation_notes(buffers: tuple[Buffer, ...]) -> list[Note]:
    places = ((b, position_of(b.slices[0].location)) for b in dict.fromkeys(buffers) if b.slices)
    return [Note(f"{buffer} is allocated here", *where) for buffer, where in places if where.file]
