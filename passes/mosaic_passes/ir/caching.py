"""Keeps the passes linear: an unrolled loop asks the same of one buffer at every step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar


class _Analysis(Protocol):
    derived: dict[Hashable, Any]


_Subject = TypeVar("_Subject", bound=_Analysis)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def derived(
    function: Callable[Concatenate[_Subject, _Arguments], _Result],
) -> Callable[Concatenate[_Subject, _Arguments], _Result]:
    """Stores the result in the first argument, a `Kernel` or a `Buffer`, until the IR changes."""

    @functools.wraps(function)
    def cached(subject: _Subject, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        key = function, args, *kwargs.items()
        if key not in subject.derived:
            subject.derived[key] = function(subject, *args, **kwargs)
        return subject.derived[key]

    return cached
