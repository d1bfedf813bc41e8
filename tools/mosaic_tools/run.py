"""The `mosaic-run` command."""

import argparse
import importlib.metadata
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from mosaic_passes import TARGETS, Diagnostic, DiagnosticError
from mosaic_passes.targets import DEFAULT_ARCH
from mosaic_tools import gpu_options, programs
from mosaic_tools.gpu_on_import import GpuOnImport

_INTERRUPTED = 128 + signal.SIGINT


class _Refused(BaseException):
    """Passes through the script's own handlers."""


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: the script's own, or else 1 for a fault in a kernel; 2 for a wrong call."""
    parser = _parser()
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a module after -m" if options.is_module else "name a script to run")
    try:
        program = (programs.module if options.is_module else programs.script)(command)
        settings = gpu_options.settings_from(options)
    except ValueError as error:
        parser.error(str(error))
    if settings["check_only"]:
        _say(f"note: {gpu_options.ZEROS_NOTICE}")
    return _Run(settings).status_of(program)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mosaic-run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a JAX program without a GPU, and verify and simulate its kernels.",
        allow_abbrev=False,
    )
    arch_help = f"the GPU: {', '.join(TARGETS)}; by default {DEFAULT_ARCH}"
    add = parser.add_argument
    gpu_options.declare(add, "", arch_help)
    add("--version", action="version", version=importlib.metadata.version("mosaic-opt"))
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments")
    return parser


class _Run:
    """The GPU stays until the process ends, for the script's exit handlers."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._has_faults = self._is_interrupted = False
        self._printed: set[Diagnostic] = set()
        self._lock = threading.RLock()

    def status_of(self, program: programs.Program) -> int:
        self._thread_hook, threading.excepthook = threading.excepthook, self._on_thread_exception
        try:
            self._start = GpuOnImport(
                _refuse,
                **self._settings,
                keep_going=self._settings["check_only"],
                on_diagnostic=self._print,
                on_fault=self._on_fault,
            )
            status = self._run(program)
            programs.join_threads()
        except (_Refused, programs.NotFound) as reason:
            _say(f"error: {reason}")
            return 2
        except KeyboardInterrupt:
            self._is_interrupted = True
            if self._start.gpu:
                self._start.gpu.cancel()
            return _INTERRUPTED
        return status or int(self._has_faults)

    def _run(self, program: programs.Program) -> int:
        try:
            program()
        except SystemExit as exit_:
            if exit_.code is None or isinstance(exit_.code, int):
                return exit_.code or 0
            print(exit_.code, file=sys.stderr)
            return 1
        except (_Refused, programs.NotFound, KeyboardInterrupt):
            raise
        except BaseException as error:
            if not self._explain(error):
                programs.print_exception(error)
            return 1
        return 0

    def _explain(self, error: BaseException) -> bool:
        """Whether `error` is a kernel's fault, and has been printed as one."""
        if not self._start.gpu:
            return False
        from mosaic_opt import ToolchainError
        from mosaic_opt.dumping import DumpError

        if isinstance(error, ToolchainError | DumpError):
            _refuse(str(error))
        if fault := self._start.gpu.fault_behind(error):
            self._on_fault(fault)
        return fault is not None

    def _on_thread_exception(self, details: threading.ExceptHookArgs) -> None:
        gpu, error = self._start.gpu, details.exc_value
        if gpu and error and (fault := gpu.fault_behind(error)):
            self._on_fault(fault)
        elif not self._is_interrupted:
            self._thread_hook(details)

    def _on_fault(self, fault: DiagnosticError) -> None:
        with self._lock:
            self._has_faults = True
            for diagnostic in fault.diagnostics:
                self._print(diagnostic)

    def _print(self, diagnostic: Diagnostic) -> None:
        with self._lock:
            if diagnostic not in self._printed and (stream := sys.__stderr__):
                self._printed.add(diagnostic)
                color = stream.isatty() and not os.environ.get("NO_COLOR")
                print(diagnostic.render(color=color), file=stream)


def _refuse(reason: str) -> NoReturn:
    raise _Refused(reason)


def _say(message: str) -> None:
    print(f"mosaic-run: {message}", file=sys.stderr)
