"""`check`, `compile` and `capture`: JAX's lowering for a GPU that need not be there."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mosaic_opt.jax_internals.offline import lower_kernels
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, Session
from mosaic_opt.results.errors import KernelError, ToolchainError
from mosaic_opt.results.kernels import CompiledKernel, LoweredKernel
from mosaic_opt.results.rewrite_costs import cost_warnings, likeliest_cause
from mosaic_opt.toolchain import assembler
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes import Diagnostic, format_diagnostics
from mosaic_passes.core.diagnostics import has_errors
from mosaic_passes.driver.catalog import NO_KERNEL, NOT_ASSEMBLED
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import DEFAULT_ARCH, target_named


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


def check(
    fn: Callable[..., Any],
    *args: Any,
    arch: str = DEFAULT_ARCH,
    legalize: bool = False,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> Report:
    """Reports whether the kernels in `fn(*args)` compile. Never raises for a fault in one.

    `rules` sets rules to "off" or "error" by name. `time_limit` is the seconds that layout
    inference may take for all of them together, or None for no limit.
    """
    target, settings = target_named(arch), RuleSettings.of(rules)
    session = Session(Mode.COMPILE, target, legalize, settings, time_limit)
    missing = None
    try:
        worker_for(arch).start()
    except ToolchainError as error:
        missing = str(error)
    found = lower_kernels(fn, args, session)
    diagnostics = list(found.diagnostics)
    if not found.kernels and not diagnostics:
        diagnostics.append(
            Diagnostic(NO_KERNEL.name, "warning", "found no Mosaic GPU kernel to check")
        )
    elif found.kernels and missing:
        message = "the kernels were verified and lowered, but LLVM and ptxas have not seen them"
        diagnostics.append(Diagnostic(NOT_ASSEMBLED.name, "warning", message, help=missing))
    else:
        for kernel in found.kernels:
            try:
                diagnostics += _assemble_for_warnings(kernel, arch)
            except KernelError as error:
                diagnostics += [d for d in error.diagnostics if d.severity == "error"]
    return Report(tuple(session.rules.apply(diagnostics)))


def _assemble_for_warnings(kernel: LoweredKernel, arch: str) -> list[Diagnostic]:
    if likeliest_cause(kernel.diagnostics):
        return cost_warnings(kernel.diagnostics, assembler.to_binary(kernel, arch).resources)
    # The resources can take a second run of ptxas.
    assembler.to_ptx_and_host_code(kernel, arch)
    return []


def compile(
    fn: Callable[..., Any],
    *args: Any,
    arch: str = DEFAULT_ARCH,
    legalize: bool = False,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> list[CompiledKernel]:
    """Compiles each kernel in `fn(*args)`. Raises `KernelError` for a fault in any."""
    target, settings = target_named(arch), RuleSettings.of(rules)
    session = Session(Mode.COMPILE, target, legalize, settings, time_limit)
    worker_for(arch).start()
    found = lower_kernels(fn, args, session)
    found.raise_errors()
    return [_with_costs(assembler.to_binary(kernel, arch), settings) for kernel in found.kernels]


def _with_costs(kernel: CompiledKernel, settings: RuleSettings) -> CompiledKernel:
    costs = settings.apply(cost_warnings(kernel.diagnostics, kernel.resources))
    diagnostics = (*kernel.diagnostics, *costs)
    if has_errors(costs):
        raise KernelError(diagnostics)
    return dataclasses.replace(kernel, diagnostics=diagnostics)


def capture(fn: Callable[..., Any], *args: Any, arch: str = DEFAULT_ARCH) -> list[str]:
    """The MLIR of each kernel in `fn(*args)`, valid or not, as `mosaic-opt` reads it.

    Raises `KernelError` if Pallas refuses a kernel before there is any IR.
    """
    found = lower_kernels(fn, args, Session(Mode.CAPTURE, target_named(arch)))
    found.raise_errors()
    return found.texts
