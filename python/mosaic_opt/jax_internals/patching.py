"""Patches that are in place while anyone needs them, and not a moment longer."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]


class PatchSet:
    def __init__(self) -> None:
        self._patches: list[tuple[dict[Any, Any], Any, Wrapper]] = []
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def wrap(self, owner: object, key: object) -> Callable[[Wrapper], Wrapper]:
        """Registers a wrapper for a module's function, or for one in a dict.

        The wrapper gets the original function as its first argument.
        """

        def register(wrapper: Wrapper) -> Wrapper:
            self._patches.append((owner if isinstance(owner, dict) else vars(owner), key, wrapper))
            return wrapper

        return register

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                for table, key, wrapper in self._patches:
                    original = table[key]
                    table[key] = functools.wraps(original)(functools.partial(wrapper, original))
                    self._undo.callback(_restore, table, key, table[key], original)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()


def _restore(table: dict[Any, Any], key: object, patched: object, original: object) -> None:
    # Whoever has replaced it since then has the last word.
    if table[key] is patched:
        table[key] = original
