"""Runs a script or a module in this process, as the `python` command would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable, Sequence

Program = Callable[[], object]

_OUR_PACKAGES = ("mosaic_tools", "mosaic_opt", "runpy")


class CannotRun(BaseException):
    """No `Exception`, so that it passes through the program's own handlers."""


def script(command: Sequence[str]) -> Program:
    """Raises `ValueError` if the script cannot be read."""
    path = os.path.abspath(command[0])
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        return lambda: _run_module("__main__", command, path)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise ValueError(f"cannot read {command[0]}: {error.strerror}") from None

    def run() -> None:
        main = _new_main(command, os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))

    return run


def module(command: Sequence[str]) -> Program:
    return lambda: _run_module(command[0], ["-m", *command[1:]], os.getcwd())


def _run_module(name: str, argv: Sequence[str], first_path: str) -> None:
    """Through the function that `python -m` calls: `run_module` would not leave `__main__` set."""
    _new_main(argv, first_path)
    try:
        runpy._run_module_as_main(name, alter_argv=name != "__main__")  # type: ignore[attr-defined]
    except SystemExit as exit_:
        if isinstance(exit_.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise CannotRun(exit_.__context__) from None
        raise


def _new_main(argv: Sequence[str], first_path: str) -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = first_path
    return main


def join_threads() -> None:
    """What Python does first on exit. It also drains the executors that are still open."""
    threading._shutdown()  # type: ignore[attr-defined]


def print_exception(error: BaseException) -> None:
    _drop_our_frames(error, set())
    sys.excepthook(type(error), error, error.__traceback__)


def _drop_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry:
        name = entry.tb_frame.f_globals.get("__name__") or ""
        if name.partition(".")[0] not in _OUR_PACKAGES:
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    for other in (error.__cause__, error.__context__):
        _drop_our_frames(other, seen)
