"""Ends JAX's layout inference at the session's time limit.

The search backtracks, so on a kernel without a solution it can run for minutes.
"""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import Any

from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_session

PATCHES = PatchSet("layout inference has no time limit")

# When the search must end, and the seconds that it was given.
_deadline: contextvars.ContextVar[tuple[float, float] | None] = contextvars.ContextVar(
    "deadline", default=None
)


class TimeLimitExceeded(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"layout inference did not end within {seconds:g} s")
        self.seconds = seconds


@contextlib.contextmanager
def limited_to(seconds: float | None) -> Iterator[None]:
    """Limits the searches inside. An enclosing limit stays in force instead."""
    own = None if seconds is None else (time.monotonic() + seconds, seconds)
    token = _deadline.set(_deadline.get() or own)
    try:
        yield
    finally:
        _deadline.reset(token)


@PATCHES.wrap(f"{MOSAIC}.layout_inference:infer_layout")
@PATCHES.wrap(f"{MOSAIC}:infer_layout")  # JAX 0.10's Pallas calls it by this name.
def _infer_in_time(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    session = current_session()
    with limited_to(session.time_limit if session else None):
        original(*args, **kwargs)


@PATCHES.wrap(f"{MOSAIC}.constraints:_reduce_system_once")
def _check_deadline(original: Callable[..., Any], system: Any) -> Any:
    """Every step of the search passes here."""
    if (deadline := _deadline.get()) and time.monotonic() >= deadline[0]:
        raise TimeLimitExceeded(deadline[1])
    return original(system)
