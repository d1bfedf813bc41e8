"""Saves kernels into a folder, beside whatever it holds already."""

import itertools
import os
import pathlib
import re
import threading

_LONGEST_NAME = 80
_SUFFIXES = (".mlir", ".ptx")


class DumpError(OSError):
    """The folder for the kernels cannot be written."""


class Dump:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = pathlib.Path(folder).absolute()  # The program may change its directory.
        self._lock = threading.Lock()
        self._saved: set[tuple[str | None, str | None]] = set()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._failure(error) from None

    def save(self, name: str, mlir: str | None, ptx: str | None) -> None:
        """The two files share the first stem that is free for both. A repeat is left out."""
        with self._lock:
            if (mlir, ptx) in self._saved or not (mlir or ptx):
                return
            self._saved.add((mlir, ptx))
        safe = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_LONGEST_NAME] or "kernel"
        for number in itertools.count(1):
            stem = safe if number == 1 else f"{safe}-{number}"
            paths = [self._folder / (stem + suffix) for suffix in _SUFFIXES]
            if any(map(os.path.lexists, paths)):
                continue
            try:
                for path, text in zip(paths, (mlir, ptx), strict=True):
                    if text:
                        with path.open("x", encoding="utf-8") as file:
                            file.write(text)
                return
            except FileExistsError:  # Another process has just taken the name.
                continue
            except OSError as error:
                raise self._failure(error) from None

    def _failure(self, error: OSError) -> DumpError:
        return DumpError(f"cannot save kernels in {self._folder}: {error.strerror}")
