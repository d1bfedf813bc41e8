"""The setting under which kernels are being lowered."""

import dataclasses
import enum
import functools
import math
import numbers
from collections.abc import Callable

import jax

from mosaic_opt.launch.simulation import Simulation
from mosaic_passes import Diagnostic, Target
from mosaic_passes.driver.rule_settings import RuleSettings

DEFAULT_TIME_LIMIT = 30.0
_TRIAL_TIME_LIMIT = 5.0


class Mode(enum.Enum):
    """What becomes of each kernel."""

    ENABLE = "JAX goes on with it, as it would without the passes"
    COMPILE = "it is lowered for the worker, and its faults are collected"
    CAPTURE = "its text is taken, before any pass has seen it"
    SIMULATE = "it becomes a call of the simulator, and its faults are collected"
    PROGRAM = "it becomes a call of the simulator, and a fault is raised at once"
    TRIAL = "it is legalized only to see whether a help may offer that"


def _ignore(diagnostic: Diagnostic) -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Session:
    """JAX's caches hold what was built under one session only for an equal one."""

    mode: Mode
    # None lets JAX ask the device.
    target: Target | None = None
    legalize: bool = False
    rules: RuleSettings = dataclasses.field(default_factory=RuleSettings)
    # Seconds that layout inference may take in one `call`, or else for each kernel; None for any.
    time_limit: float | None = DEFAULT_TIME_LIMIT
    # In the two modes that simulate.
    simulation: Simulation | None = None
    report: Callable[[Diagnostic], object] = dataclasses.field(default=_ignore, compare=False)
    # Unique to one call of `check` or its kind, which sees every kernel anew, on stand-in devices.
    call: object | None = None

    def __post_init__(self) -> None:
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, numbers.Real) and 0 < limit < math.inf):
            raise ValueError(f"time_limit is a positive number of seconds or None, not {limit!r}")

    def as_trial(self) -> "Session":
        """It says nothing, and does not keep the user waiting for long."""
        seconds = min(self.time_limit or math.inf, _TRIAL_TIME_LIMIT)
        return Session(Mode.TRIAL, self.target, True, self.rules, seconds, call=self.call)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """JAX asks for it at every look into a cache."""
        return hash(tuple(getattr(self, f.name) for f in dataclasses.fields(self) if f.compare))


# A user context is part of the key of JAX's tracing, lowering and dispatch caches.
thread_session = jax.make_user_context(None)
set_process_session = thread_session.set_global


def current_session() -> Session | None:
    return thread_session.value


def current_simulation() -> Simulation | None:
    session = current_session()
    return session.simulation if session else None
