"""`check`, `compile` and `capture`: JAX's lowering for a GPU that need not be there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from mosaic_opt.jax_internals.offline import lower_kernels
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, Session
from mosaic_opt.results.errors import KernelError, ToolchainError
from mosaic_opt.results.kernels import CompiledKernel
from mosaic_opt.results.report import Report
from mosaic_opt.results.resources import Resources
from mosaic_opt.results.rewrite_costs import cost_warnings, likeliest_cause
from mosaic_opt.toolchain import assembler
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import has_errors
from mosaic_passes.driver.catalog import NO_KERNEL, NOT_ASSEMBLED
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import DEFAULT_ARCH, target_named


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
    session = compiling_session(arch, legalize, rules, time_limit)
    diagnostics, _ = examine(fn, args, session, wants_resources=False)
    return Report(diagnostics)


def compiling_session(
    arch: str, legalize: bool, rules: RuleLevels | None, time_limit: float | None
) -> Session:
    """Raises `ValueError` for a setting that makes no sense."""
    return Session(Mode.COMPILE, target_named(arch), legalize, RuleSettings.of(rules), time_limit)


def examine(
    fn: Callable[..., Any], args: Sequence[Any], session: Session, *, wants_resources: bool
) -> tuple[tuple[Diagnostic, ...], tuple[Resources, ...]]:
    """The work of `check`. Resources can take a second run of ptxas, so they come on request."""
    assert session.target
    arch, resources = session.target.name, []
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
                if wants_resources or likeliest_cause(kernel.diagnostics):
                    resources.append(assembler.to_binary(kernel, arch).resources)
                    diagnostics += cost_warnings(kernel.diagnostics, resources[-1])
                else:
                    assembler.to_ptx_and_host_code(kernel, arch)
            except KernelError as error:
                diagnostics += [d for d in error.diagnostics if d.severity == "error"]
    return tuple(session.rules.apply(diagnostics)), tuple(resources) if wants_resources else ()


def compile(
    fn: Callable[..., Any],
    *args: Any,
    arch: str = DEFAULT_ARCH,
    legalize: bool = False,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> list[CompiledKernel]:
    """Compiles each kernel in `fn(*args)`. Raises `KernelError` for a fault in any."""
    session = compiling_session(arch, legalize, rules, time_limit)
    worker_for(arch).start()
    found = lower_kernels(fn, args, session)
    found.raise_errors()
    return [_with_costs(assembler.to_binary(each, arch), session.rules) for each in found.kernels]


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
