"""One run of a program on a simulated GPU: what is printed, and the exit status."""

import contextlib
import signal
import sys
import threading
from typing import Any, NoReturn

from mosaic_passes import Diagnostic, DiagnosticError
from mosaic_passes.core.diagnostics import wants_color
from mosaic_passes.driver.catalog import NO_KERNEL
from mosaic_passes.driver.rule_settings import RuleSettings
from mosaic_tools.common.gpu_on_import import GpuOnImport
from mosaic_tools.common.options import ZEROS_NOTICE
from mosaic_tools.run import programs

_INTERRUPTED = 128 + signal.SIGINT


class ProgramRun:
    """The GPU stays until the process ends, for the script's exit handlers."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._has_faults = self._is_interrupted = False
        self._printed: set[Diagnostic] = set()
        self._lock = threading.RLock()

    def status_of(self, program: programs.Program) -> int:
        if self._settings["check_only"]:
            _say(f"note: {ZEROS_NOTICE}")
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
        except programs.CannotRun as reason:
            _say(f"error: {reason}")
            return 2
        except KeyboardInterrupt:
            self._is_interrupted = True
            if self._start.gpu:
                self._start.gpu.cancel()
            return _INTERRUPTED
        if not (status or self._has_faults):
            self._warn_if_no_kernel()
        self._print_profile()
        return status or int(self._has_faults)

    def _print_profile(self) -> None:
        if self._start.profile and self._start.profile.kernels and sys.__stderr__:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()  # Where both streams go to one file, the table comes last.
            print(self._start.profile, file=sys.__stderr__)

    def _warn_if_no_kernel(self) -> None:
        if self._start.gpu and not self._start.gpu.has_seen_kernels:
            warning = Diagnostic(NO_KERNEL.name, "warning", "the program ran no Mosaic GPU kernel")
            for diagnostic in RuleSettings.of(self._settings["rules"]).apply([warning]):
                self._has_faults = diagnostic.severity == "error"
                self._print(diagnostic)

    def _run(self, program: programs.Program) -> int:
        try:
            program()
        except SystemExit as exit_:
            if exit_.code is None or isinstance(exit_.code, int):
                return exit_.code or 0
            print(exit_.code, file=sys.stderr)
            return 1
        except (programs.CannotRun, KeyboardInterrupt):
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
        from mosaic_opt.results.dump import DumpError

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
                print(diagnostic.render(color=wants_color(stream)), file=stream)


def _refuse(reason: str) -> NoReturn:
    raise programs.CannotRun(reason)


def _say(message: str) -> None:
    print(f"mosaic-run: {message}", file=sys.stderr)
