"""The settings and the state that the kernels of one simulated call or program share."""

import dataclasses
import numbers
import threading
from collections.abc import Callable, Sequence

from mosaic_opt.results.dump import Dump
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.profile import Profile
from mosaic_passes import Diagnostic
from mosaic_passes.driver.rule_settings import RuleSettings
from mosaic_sim import DEFAULT_STEP_LIMIT
from mosaic_sim.ptx.types import Array


@dataclasses.dataclass(eq=False)
class Simulation:
    """The kernels run on XLA's threads, not on the caller's."""

    step_limit: int | None = DEFAULT_STEP_LIMIT
    lockstep: bool = True
    checks: bool = True
    rules: RuleSettings = dataclasses.field(default_factory=RuleSettings)
    on_diagnostic: Callable[[Diagnostic], object] = print
    # Gets each fault before the program does, which may catch it.
    on_fault: Callable[[KernelError], object] = lambda fault: None
    check_only: bool = False
    # Whether a kernel that does not compile gives zeros, in place of an exception.
    keep_going: bool = False
    dump: Dump | None = None
    exact_mma: bool = False
    # None is one for each core.
    workers: int | None = None
    profile: Profile | None = None

    def __post_init__(self) -> None:
        limit = self.step_limit
        if limit is not None and not (isinstance(limit, numbers.Real) and limit >= 1):
            raise ValueError(f"step_limit is a positive number or None, not {limit!r}")
        workers = self.workers
        if workers is not None and not (isinstance(workers, numbers.Integral) and workers >= 1):
            raise ValueError(f"workers is a positive integer or None, not {workers!r}")
        if not isinstance(self.profile, Profile | None):
            raise TypeError(f"profile is a mosaic_opt.Profile() or None, not {self.profile!r}")
        self.cancelled = threading.Event()
        self.lowered_kernels = 0
        # The calls that have given zeros in place of results.
        self.skipped_calls = 0
        # The results of the kernel that ran last, which a dependent kernel has to wait for.
        self.last_results: Sequence[Array] = ()
        self._reported: set[Diagnostic] = set()
        self._lock = threading.Lock()

    def report(self, diagnostic: Diagnostic) -> None:
        """A kernel is lowered again for each function that calls it, and may run many times."""
        with self._lock:
            if diagnostic not in self._reported:
                self._reported.add(diagnostic)
                self.on_diagnostic(diagnostic)
