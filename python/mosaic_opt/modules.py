"""From a loaded module, such as a captured file, to lowered IR, PTX or a cubin.

Each function lowers the module in place. `auto_barriers` overrides what the module records, and
`time_limit` is the seconds that layout inference may take, or None for no limit. `rules` says
which rules may explain a failure; only the passes run the rules themselves.
"""

import dataclasses

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.capture import replay
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.kernels import CompiledKernel, LoweredKernel
from mosaic_opt.results.memory_map import memory_map
from mosaic_opt.toolchain import assembler
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes import TARGETS, Diagnostic, Target
from mosaic_passes.driver.rule_settings import RuleLevels
from mosaic_passes.hardware.targets import module_capability, module_target
from mosaic_passes.ir.kernel import LAUNCH, kernels_of
from mosaic_passes.ir.ops import position
from mosaic_passes.reading import portability
from mosaic_passes.reading.loader import RULE as INVALID_INPUT


def lower(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> None:
    with portability.naming_releases(module):
        replay.lower(module, _target(module), auto_barriers, time_limit, rules)


def to_ptx(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> str:
    with portability.naming_releases(module):
        return assembler.to_ptx(*_lower_for_assembly(module, auto_barriers, time_limit, rules))


def to_binary(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    max_spill_bytes: int | None = None,
) -> CompiledKernel:
    """Raises `KernelError` if ptxas spills more than `max_spill_bytes`."""
    worker_for(_target(module).name).start()
    maps = [memory_map(k) for k in kernels_of(module.operation) if k.root.name == LAUNCH]
    with portability.naming_releases(module):
        kernel, arch = _lower_for_assembly(module, auto_barriers, time_limit, rules)
        # The lowering has refused any other number of kernels.
        [memory] = maps
        return assembler.to_binary(
            dataclasses.replace(kernel, memory=memory), arch, max_spill_bytes
        )


def _lower_for_assembly(
    module: ir.Module,
    auto_barriers: bool | None,
    time_limit: float | None,
    rules: RuleLevels | None,
) -> tuple[LoweredKernel, str]:
    arch = _target(module).name
    worker_for(arch).start()
    replay.lower(module, _target(module), auto_barriers, time_limit, rules)
    return replay.serialize(module), arch


def _target(module: ir.Module) -> Target:
    if target := module_target(module.operation):
        return target
    message = "the module names no architecture"
    if capability := module_capability(module.operation):
        message = f"the module is for sm_{capability[0]}{capability[1]}, which is not supported"
    help_ = f"pass --arch, with one of {', '.join(TARGETS)}"
    where = position(module.operation)
    raise KernelError([Diagnostic(INVALID_INPUT, "error", message, *where, help=help_)])
