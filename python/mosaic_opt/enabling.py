"""`enable`: the passes inside JAX's own pipeline."""

import contextlib
import sys
import threading
from collections.abc import Callable

from mosaic_opt.jax_internals import hooks
from mosaic_opt.jax_internals.session import (
    DEFAULT_TIME_LIMIT,
    Session,
    set_process_session,
    thread_session,
)
from mosaic_passes import Diagnostic
from mosaic_passes.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.targets import target_named

_lock = threading.RLock()
# The last one is in force.
_process_wide: list["Enabled"] = []


class Enabled:
    """In force for the whole process until `disable`, or, under `with`, for the block alone."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._scopes: list[contextlib.ExitStack] = []
        self._hooks = contextlib.ExitStack()
        with _lock:
            self._hooks.enter_context(hooks.installed())
            _process_wide.append(self)
            set_process_session(session)

    def disable(self) -> None:
        with _lock:
            if self in _process_wide:
                _process_wide.remove(self)
                set_process_session(_process_wide[-1]._session if _process_wide else None)
                self._hooks.close()

    def __enter__(self) -> "Enabled":
        scope = contextlib.ExitStack()
        scope.enter_context(hooks.installed())
        scope.enter_context(thread_session(self._session))
        self._scopes.append(scope)
        self.disable()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scopes.pop().close()


def print_diagnostic(diagnostic: Diagnostic) -> None:
    print(diagnostic.render(color=sys.stderr.isatty()), file=sys.stderr)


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
    `check`.
    """
    target = target_named(arch) if arch else None
    return Enabled(
        Session(
            legalize=legalize,
            time_limit=time_limit,
            rules=RuleSettings.of(rules),
            target=target,
            report=on_diagnostic,
        )
    )


def disable() -> None:
    """Ends every process-wide `enable`."""
    with _lock:
        for enabled in list(_process_wide):
            enabled.disable()
