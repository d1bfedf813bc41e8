"""The exceptions of the public API."""

from mosaic_passes import DiagnosticError, catalog

LOWERING_FAILED = catalog.LOWERING_FAILED.name


class KernelError(DiagnosticError):
    """A fault in a kernel. `diagnostics` says what and where."""


class ToolchainError(RuntimeError):
    """The tools that make PTX are missing or broken. The kernel is not at fault."""
