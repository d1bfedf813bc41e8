"""Patches that are in place while anyone needs them, and not a moment longer."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mosaic_opt.jax_internals.releases import support

Wrapper = Callable[..., Any]


class PatchSet:
    def __init__(self) -> None:
        self._patches: list[tuple[Any, Any, Wrapper]] = []
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def wrap(self, owner: object, key: object) -> Callable[[Wrapper], Wrapper]:
        """Registers a wrapper for a function of a module, a class or a dict.

        The wrapper gets the original function as its first argument.
        """

        def register(wrapper: Wrapper) -> Wrapper:
            self._patches.append((owner, key, wrapper))
            return wrapper

        return register

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                with contextlib.ExitStack() as undo:  # All of them, or none.
                    for patch in self._patches:
                        undo.enter_context(_patched(*patch))
                    self._undo = undo.pop_all()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()


@contextlib.contextmanager
def _patched(owner: Any, key: Any, wrapper: Wrapper) -> Iterator[None]:
    table = owner if isinstance(owner, dict) else vars(owner)
    assign = owner.__setitem__ if isinstance(owner, dict) else functools.partial(setattr, owner)
    if key not in table:
        raise support.missing(owner, key)
    original = table[key]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    assign(key, replacement)
    try:
        yield
    finally:
        # Whoever has replaced it since then has the last word.
        if table.get(key) is replacement:
            assign(key, original)
