"""What every rule consists of."""

import dataclasses
from collections.abc import Callable

from jaxlib.mlir import ir

from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.diagnostics import Diagnostic, Note, Position


@dataclasses.dataclass(frozen=True)
class Finding:
    message: str
    # Replaces the rule's general help.
    help: str | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    # The ops to check, most telling first.
    candidates: Callable[[Kernel], list[ir.Operation]]
    check: Callable[[ir.Operation, Kernel], Finding | None]
    # What the author can do.
    help: str
    # Who sets the limit.
    note: str | None = None
    # What a rewrite can do, as in "let --mosaic-legalize pad it".
    fix: str | None = None
    once_per_kernel: bool = False

    def diagnose(
        self, finding: Finding, where: Position, declined: str | None = None
    ) -> Diagnostic:
        """The error for `finding`. `declined` is why the rewrite left it alone."""
        message, help_ = finding.message, finding.help or self.help
        if declined:
            message += f"; cannot {self.fix}: {declined}"
        elif self.fix and not finding.help:
            help_ += f", or let --mosaic-legalize {self.fix}"
        notes = (Note(self.note),) if self.note else ()
        return Diagnostic(self.name, "error", message, *where, help=help_, notes=notes)
