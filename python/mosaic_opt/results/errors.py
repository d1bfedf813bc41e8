"""The exceptions of the public API."""

from mosaic_passes import DiagnosticError
from mosaic_passes.core import releases
from mosaic_passes.driver import catalog

LOWERING_FAILED = catalog.LOWERING_FAILED.name


class KernelError(DiagnosticError):
    """A fault in a kernel. `diagnostics` says what and where."""


class ToolchainError(RuntimeError):
    """The tools that make PTX are missing or broken. The kernel is not at fault."""


class UnsupportedJaxError(ToolchainError, releases.UnsupportedRelease):
    """The installed JAX lacks something that mosaic-opt hooks into."""


class UntestedJaxWarning(UserWarning):
    """The installed JAX is no tested release, or lacks a name that an optional feature needs."""
