"""`SimulatedGpu`: a whole program on the CPU, as if the machine had the target."""

import contextlib
import os
import threading
from collections.abc import Callable

from mosaic_opt.api.enable import print_diagnostic, underlying
from mosaic_opt.jax_internals.cpu import backend, dot_algorithms, faults, lowering, program
from mosaic_opt.jax_internals.hook import hooks
from mosaic_opt.jax_internals.releases.patching import installed
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, Session
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.results.dump import Dump
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.profile import Profile
from mosaic_opt.toolchain.packages import find_toolchain
from mosaic_passes import Diagnostic
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import DEFAULT_ARCH, target_named
from mosaic_sim import DEFAULT_STEP_LIMIT

_in_use = threading.Lock()


class SimulatedGpu:
    """Under `with`, JAX's devices answer as the target, and kernels run in the simulator.

    That holds for all threads. A fault goes to `on_fault`, and is then raised as a `KernelError`
    by the call that compiled or ran the kernel. With `check_only`, kernels are compiled and give
    zeros; with `keep_going`, so do those that fail to compile. `dump` is a folder for each
    kernel's MLIR and PTX. The other settings are as in `simulate`.
    """

    def __init__(
        self,
        arch: str = DEFAULT_ARCH,
        *,
        legalize: bool = False,
        check_only: bool = False,
        keep_going: bool = False,
        dump: str | os.PathLike[str] | None = None,
        rules: RuleLevels | None = None,
        time_limit: float | None = DEFAULT_TIME_LIMIT,
        step_limit: int | None = DEFAULT_STEP_LIMIT,
        lockstep: bool = True,
        checks: bool = True,
        exact_mma: bool = False,
        workers: int | None = None,
        profile: Profile | None = None,
        on_diagnostic: Callable[[Diagnostic], object] = print_diagnostic,
        on_fault: Callable[[KernelError], object] = lambda fault: None,
    ) -> None:
        target, settings = target_named(arch), RuleSettings.of(rules)
        find_toolchain()
        self._target = target
        self._simulation = simulation = Simulation(
            step_limit,
            lockstep,
            checks,
            settings,
            on_diagnostic,
            on_fault,
            check_only,
            keep_going,
            dump=None if dump is None else Dump(dump),
            exact_mma=exact_mma,
            workers=workers,
            profile=profile,
        )
        self._session = Session(
            Mode.PROGRAM, target, legalize, settings, time_limit, simulation, simulation.report
        )

    @property
    def has_seen_kernels(self) -> bool:
        return self._simulation.lowered_kernels > 0

    @property
    def skipped_calls(self) -> int:
        """How often a kernel has given zeros in place of its results."""
        return self._simulation.skipped_calls

    def cancel(self) -> None:
        """Stops the kernels that run in any thread, and those that are yet to start."""
        self._simulation.cancelled.set()

    @staticmethod
    def fault_behind(error: BaseException) -> KernelError | None:
        """The fault in a kernel or in one of its buffers that `error` stands for, if any."""
        return program.as_fault(error)

    def __enter__(self) -> "SimulatedGpu":
        if not _in_use.acquire(blocking=False):
            raise RuntimeError("this process already has a simulated GPU")
        with contextlib.ExitStack() as stack:
            stack.callback(_in_use.release)
            stack.enter_context(hooks.installed())
            stack.enter_context(
                installed(
                    lowering.PATCHES, dot_algorithms.PATCHES, faults.PATCHES, *program.PATCHES
                )
            )
            stack.enter_context(backend.posing_as(self._target))
            stack.enter_context(underlying(self._session))
            self._simulation.cancelled.clear()
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()
