"""What the hook collects for a caller that does not leave the kernels to JAX."""

import contextvars
import dataclasses
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import has_errors


@dataclasses.dataclass(eq=False)
class Findings:
    kernels: list[LoweredKernel] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    # Of the last kernel that was prepared for the simulator.
    ptx: str | None = None
    # The whole function, as a `jax.stages.Lowered`.
    lowered: Any = None
    # JAX's own exception behind the first error.
    cause: BaseException | None = None
    # Each module that has come to the hook, with the fields of its `LoweredKernel` that can be
    # read only there, before the lowering makes addresses of its buffers.
    hooked: list[tuple[ir.Module, dict[str, Any]]] = dataclasses.field(default_factory=list)

    def add_failure(self, diagnostics: list[Diagnostic], cause: BaseException | None) -> None:
        self.diagnostics += diagnostics
        self.cause = self.cause or cause

    def raise_errors(self) -> None:
        if has_errors(self.diagnostics):
            raise KernelError(self.diagnostics) from self.cause


collecting: contextvars.ContextVar[Findings | None] = contextvars.ContextVar("found", default=None)
