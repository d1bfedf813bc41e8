"""From a loaded module, such as a captured file, to lowered IR, PTX or a cubin.

Each function lowers the module in place. `auto_barriers` overrides what the module records, and
`time_limit` is the seconds that layout inference may take, or None for no limit. `rules` says
which rules may explain a failure; only the passes run the rules themselves.
"""

import dataclasses

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.capture import recording, replay
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, Session
from mosaic_opt.results.kernels import CompiledKernel
from mosaic_opt.results.memory_map import memory_map
from mosaic_opt.toolchain import assembler
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes import TARGETS, Target
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import module_capability, module_target
from mosaic_passes.reading import portability


def lower(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> None:
    with portability.naming_releases(module):
        replay.lower(module, _session(module, rules, time_limit), auto_barriers)


def to_ptx(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
) -> str:
    return to_binary(module, auto_barriers, rules=rules, time_limit=time_limit).ptx


def to_binary(
    module: ir.Module,
    auto_barriers: bool | None = None,
    *,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    max_spill_bytes: int | None = None,
) -> CompiledKernel:
    """Raises `KernelError` if ptxas spills more than `max_spill_bytes`."""
    arch = _target(module).name
    worker_for(arch).start()
    with portability.naming_releases(module):
        memory = memory_map(recording.launched_kernel(module))
        replay.lower(module, _session(module, rules, time_limit), auto_barriers)
        kernel = dataclasses.replace(replay.serialize(module), memory=memory)
        return assembler.to_binary(kernel, arch, max_spill_bytes)


def _session(module: ir.Module, rules: RuleLevels | None, time_limit: float | None) -> Session:
    settings = RuleSettings.of(rules)
    return Session(Mode.COMPILE, _target(module), False, settings, time_limit, call=object())


def _target(module: ir.Module) -> Target:
    if target := module_target(module.operation):
        return target
    message = "the module names no architecture"
    if capability := module_capability(module.operation):
        message = f"the module is for sm_{capability[0]}{capability[1]}, which is not supported"
    help_ = f"pass --arch, with one of {', '.join(TARGETS)}"
    raise recording.refusal(module.operation, message, help_)
