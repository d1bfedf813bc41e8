"""`simulate`: what a function would give on a GPU, computed on the CPU."""

from collections.abc import Callable
from typing import Any

from mosaic_opt.api.enable import print_diagnostic
from mosaic_opt.jax_internals.cpu.function import run_on_cpu
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, Session
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.results.profile import Profile
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes import Diagnostic
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import DEFAULT_ARCH, target_named
from mosaic_sim import DEFAULT_STEP_LIMIT


def simulate(
    fn: Callable[..., Any],
    *arrays: Any,
    arch: str = DEFAULT_ARCH,
    legalize: bool = False,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    step_limit: int | None = DEFAULT_STEP_LIMIT,
    lockstep: bool = True,
    checks: bool = True,
    exact_mma: bool = False,
    workers: int | None = None,
    profile: Profile | None = None,
    on_diagnostic: Callable[[Diagnostic], object] = print_diagnostic,
) -> Any:
    """`fn(*arrays)`, with the PTX of its kernels run by the simulator and the rest by JAX.

    Raises `KernelError` for a kernel that does not compile, or that faults while it runs. A
    cluster that takes more than `step_limit` steps counts as endless. Without `lockstep`, the
    warps of a warpgroup run one at a time. `checks` looks for races, stray accesses and uses of
    uninitialized memory. With `exact_mma`, MMAs round as the target's tensor cores do, which is
    slower. A long kernel runs in up to `workers` processes, by default one for each core.
    Each kernel adds its counts to `profile`. `time_limit` is as in `check`, and the other settings
    are as in `enable`.
    """
    target, settings = target_named(arch), RuleSettings.of(rules)
    simulation = Simulation(
        step_limit,
        lockstep,
        checks,
        settings,
        on_diagnostic,
        exact_mma=exact_mma,
        workers=workers,
        profile=profile,
    )
    session = Session(Mode.SIMULATE, target, legalize, settings, time_limit, simulation)
    worker_for(arch).start()
    return run_on_cpu(fn, arrays, session, on_diagnostic)
