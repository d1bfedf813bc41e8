"""The exceptions of the public API."""

from mosaic_passes import DiagnosticError

# A failure of JAX's lowering, of LLVM or of ptxas that no rule explains.
LOWERING_FAILED = "lowering-failed"


class KernelError(DiagnosticError):
    """A fault in a kernel. `diagnostics` says what and where."""


class ToolchainError(RuntimeError):
    """The tools that make PTX are missing or broken. The kernel is not at fault."""
