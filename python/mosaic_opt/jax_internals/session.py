"""The setting under which kernels are being lowered."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
from jaxlib.mlir import ir

from mosaic_opt.launch.simulated_kernel import Simulation
from mosaic_opt.results.journal import Journal
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_opt.results.resources import MemoryBuffer
from mosaic_passes import Diagnostic, Target
from mosaic_passes.analysis.footprints import StatementBuffers
from mosaic_passes.driver.rule_settings import RuleSettings

DEFAULT_TIME_LIMIT = 30.0
_TRIAL_TIME_LIMIT = 5.0


@dataclasses.dataclass(eq=False)
class Findings:
    """What lowering a function without a GPU has produced."""

    kernels: list[LoweredKernel] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    # Of the last kernel that was prepared for the simulator.
    ptx: str | None = None
    # The whole function, as a `jax.stages.Lowered`.
    lowered: Any = None
    # JAX's own exception behind the first error.
    cause: BaseException | None = None
    # The modules that the hook has seen, with their remarks.
    seen: list[tuple[ir.Module, tuple[Diagnostic, ...]]] = dataclasses.field(default_factory=list)
    # For simulation: what their statements name, before the lowering makes addresses of that.
    buffers: list[tuple[ir.Module, StatementBuffers]] = dataclasses.field(default_factory=list)
    # By the id of a module in `seen`: its buffers, which must be read as early.
    memory: dict[int, tuple[MemoryBuffer, ...] | None] = dataclasses.field(default_factory=dict)


def _ignore(diagnostic: Diagnostic) -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Session:
    """JAX's caches hold what was built under one session only for an equal one."""

    legalize: bool = False
    capture: bool = False
    # Seconds that layout inference may take for one kernel; None for no limit.
    time_limit: float | None = DEFAULT_TIME_LIMIT
    rules: RuleSettings = dataclasses.field(default_factory=RuleSettings)
    # None lets JAX ask the device.
    target: Target | None = None
    # Unique to a call of `check` and its kind, which must see every kernel anew.
    offline: object | None = None
    # Set if the kernels are lowered for the CPU backend, as calls of the simulator.
    simulation: Simulation | None = None
    # Set if the session spans a whole program, whose kernels come one by one.
    journal: Journal | None = None
    # Set while legalizing is only tried, to see whether a help may offer it.
    is_trial: bool = False
    report: Callable[[Diagnostic], object] = dataclasses.field(default=_ignore, compare=False)

    def __post_init__(self) -> None:
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, numbers.Real) and 0 < limit < math.inf):
            raise ValueError(f"time_limit is a positive number of seconds or None, not {limit!r}")

    def as_trial(self) -> "Session":
        """It says nothing, and does not keep the user waiting for long."""
        return dataclasses.replace(
            self,
            legalize=True,
            time_limit=min(self.time_limit or math.inf, _TRIAL_TIME_LIMIT),
            simulation=None,
            journal=None,
            is_trial=True,
            report=_ignore,
        )

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """JAX asks for it at every look into a cache."""
        return hash(tuple(getattr(self, f.name) for f in dataclasses.fields(self) if f.compare))


# A user context is part of the key of JAX's tracing, lowering and dispatch caches.
_current = jax.make_user_context(None)


def current_session() -> Session | None:
    return _current.value


def is_simulating() -> bool:
    session = current_session()
    return bool(session and session.simulation)


def thread_session(session: Session | None) -> contextlib.AbstractContextManager[None]:
    return _current(session)


def set_process_session(session: Session | None) -> None:
    _current.set_global(session)
