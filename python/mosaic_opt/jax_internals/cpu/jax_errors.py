"""Lets a program that knows nothing of mosaic-opt catch what it would catch on a GPU."""

import traceback
from collections.abc import Callable
from typing import Any

from mosaic_opt.jax_internals import inference
from mosaic_opt.jax_internals.session import thread_session
from mosaic_opt.jax_internals.user_lines import is_users_code
from mosaic_opt.results.errors import LOWERING_FAILED, KernelError

_SECONDS_FOR_JAX = 3


class _AlsoJaxError(KernelError):
    """Its `args` are those of JAX's exception, which autotuners search."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelError, (self.diagnostics,)


def as_jax_would_raise(fault: KernelError, cause: BaseException | None) -> KernelError:
    """`fault`, with the type and the words of JAX's exception as well."""
    if cause is None or isinstance(cause, inference.TimeLimitExceeded):
        return fault
    try:
        both = type(
            KernelError.__name__, (_AlsoJaxError, type(cause)), {"__module__": "mosaic_opt"}
        )
        error = both.__new__(both)  # type: ignore[call-overload]
    except TypeError:  # The two types cannot be combined.
        error = _AlsoJaxError(())
    vars(error).update(vars(cause))
    error.diagnostics, error.args = fault.diagnostics, cause.args
    error.text = f"{fault}\nJAX raised {type(cause).__name__}: {cause}"
    return error


def jax_exception_from(lower: Callable[[], object]) -> Exception | None:
    """What JAX alone makes of a kernel that the passes have stopped."""
    try:
        with thread_session(None), inference.limited_to(_SECONDS_FOR_JAX):
            lower()
    except inference.TimeLimitExceeded:
        pass
    except Exception as error:
        return error
    return None


def programs_own_exception(fault: KernelError) -> BaseException | None:
    """What the Python code of a kernel's body has raised itself, such as a NameError."""
    cause = fault.__cause__
    if cause is None or any(d.rule != LOWERING_FAILED for d in fault.diagnostics):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
    return cause if frames and is_users_code(frames[-1].f_code) else None
