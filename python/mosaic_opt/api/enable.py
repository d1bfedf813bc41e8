"""`enable`: the passes inside JAX's own pipeline."""

import contextlib
import dataclasses
import dis
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from mosaic_opt.jax_internals.hook import hooks
from mosaic_opt.jax_internals.session import (
    DEFAULT_TIME_LIMIT,
    Mode,
    Session,
    set_process_session,
    thread_session,
)
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import wants_color
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.hardware.targets import target_named

# The first instruction of a `with`, up to Python 3.13 and after it.
_STARTS_WITH = ("BEFORE_WITH", "LOAD_SPECIAL")

_lock = threading.RLock()
# The last one is in force.
_process_wide: list["Enabled"] = []
# That of a simulated GPU. It is in force when no other is, and those build on it.
_underlying: list[Session] = []


def _update_process_session() -> None:
    sessions = [*_underlying, *(enabled._session for enabled in _process_wide)]
    set_process_session(sessions[-1] if sessions else None)


@contextlib.contextmanager
def underlying(session: Session) -> Iterator[None]:
    """Puts `session` in force for the process, in place of any earlier `enable`."""
    with _lock:
        earlier, _process_wide[:] = list(_process_wide), []
        _underlying.append(session)
        _update_process_session()
    try:
        yield
    finally:
        with _lock:
            disable()
            _process_wide[:] = earlier
            _underlying.pop()
            _update_process_session()


class Enabled:
    """In force for the whole process until `disable`, or, under `with`, for the block alone."""

    def __init__(self, session: Session, *, process_wide: bool = True) -> None:
        self._session = session
        # By thread, since several may enter one object.
        self._scopes: dict[int, list[contextlib.ExitStack]] = {}
        self._hooks = contextlib.ExitStack()
        if process_wide:
            with _lock:
                self._hooks.enter_context(hooks.installed())
                _process_wide.append(self)
                set_process_session(session)

    def disable(self) -> None:
        with _lock:
            if self in _process_wide:
                _process_wide.remove(self)
                _update_process_session()
                self._hooks.close()

    def __enter__(self) -> "Enabled":
        scope = contextlib.ExitStack()
        scope.enter_context(hooks.installed())
        scope.enter_context(thread_session(self._session))
        self._scopes.setdefault(threading.get_ident(), []).append(scope)
        self.disable()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scopes[threading.get_ident()].pop().close()


def _is_followed_by_with(caller: FrameType) -> bool:
    """Whether the result of the call that `caller` is making goes straight to a `with`."""
    following = (dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    return next((name for name in following if name not in ("CACHE", "COPY")), "") in _STARTS_WITH


def print_diagnostic(diagnostic: Diagnostic) -> None:
    print(diagnostic.render(color=wants_color(sys.stderr)), file=sys.stderr)


def enable(
    legalize: bool = False,
    *,
    arch: str | None = None,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    on_diagnostic: Callable[[Diagnostic], object] = print_diagnostic,
) -> Enabled:
    """Verifies, or also rewrites, every Mosaic GPU kernel that JAX lowers from now on.

    A fault raises `KernelError`. Remarks and warnings go to `on_diagnostic`. `arch` is for
    lowering ahead of time; by default JAX asks the GPU. `rules` and `time_limit` are as in
    `check`, but each kernel has the time to itself.
    """
    target, settings = target_named(arch) if arch else None, RuleSettings.of(rules)
    session = Session(Mode.ENABLE, target, legalize, settings, time_limit, report=on_diagnostic)
    for gpu in _underlying:
        session = dataclasses.replace(
            gpu,
            legalize=legalize or gpu.legalize,
            time_limit=time_limit,
            rules=gpu.rules if rules is None else settings,
            report=gpu.report if on_diagnostic is print_diagnostic else on_diagnostic,
        )
    # Other threads must not see a block's session, even in the moment before the block begins.
    return Enabled(session, process_wide=not _is_followed_by_with(sys._getframe(1)))


def disable() -> None:
    """Ends every process-wide `enable`."""
    with _lock:
        for enabled in list(_process_wide):
            enabled.disable()
