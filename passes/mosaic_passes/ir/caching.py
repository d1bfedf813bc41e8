"""Keeps the passes linear: an unrolled loop asks the same of one buffer at every step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar


class _Analysis(Protocol):
    derived: dict[Hashable, Any]


_Subject = TypeVar("_Subject", bound=_Analysis)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MISSING = object()


def derived(
    function: Callable[Concatenate[_Subject, _Arguments], _Result],
) -> Callable[Concatenate[_Subject, _Arguments], _Result]:
    """Stores the result in the first argument, a `Kernel` or a `Buffer`, until the IR changes."""

    @functools.wraps(function)
    def cached(subject: _Subject, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        key = function, args, *kwargs.items()
        if (result := subject.derived.get(key, _MISSING)) is _MISSING:
            result = subject.derived[key] = function(subject, *args, **kwargs)
        return result

    return cached
