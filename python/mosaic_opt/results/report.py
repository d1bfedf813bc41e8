"""The verdict on a function's kernels."""

import dataclasses

from mosaic_passes import Diagnostic, format_diagnostics
from mosaic_passes.core.diagnostics import has_errors


@dataclasses.dataclass(frozen=True)
class Report:
    diagnostics: tuple[Diagnostic, ...]

    @property
    def ok(self) -> bool:
        return not has_errors(self.diagnostics)

    def format(self, output_format: str = "text") -> str:
        """The report as "text", "json", "sarif" or "github"."""
        return format_diagnostics(self.diagnostics, output_format)

    def __str__(self) -> str:
        return self.format()
