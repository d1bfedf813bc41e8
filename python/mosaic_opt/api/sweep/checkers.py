"""Starts, reuses and stops the processes that check a sweep's configurations."""

import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
import re
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from mosaic_opt.api.sweep.messages import Outcome, import_path
from mosaic_opt.jax_internals.user_lines import is_users
from mosaic_opt.results.errors import ToolchainError
from mosaic_opt.toolchain.child_process import ChildProcess
from mosaic_passes import Note
from mosaic_passes.core.diagnostics import Position

_SCRIPT = pathlib.Path(__file__).with_name("checker_process.py")
# An executor's process never learns that a sweep is over, so it stops checkers that have no work.
_IDLE_SECONDS = 5.0
_SECONDS_FOR_STACK = 2.0
# What `faulthandler` prints: a heading, and then the frames, innermost first.
_STACK = "Fatal Python error: "
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


class Checkers:
    """Those of one sweep in this process: as many as have had work at once.

    A pickled copy is the same object for all tasks that reach one process. No checker serves two
    sweeps, since it would keep the modules and the settings of the first.
    """

    def __init__(self, name: str, pickled_job: bytes, timeout: float | None) -> None:
        self._name, self._pickled_job, self._timeout = name, pickled_job, timeout
        self._lock = threading.Lock()
        self._busy: set[ChildProcess] = set()
        self._idle: dict[ChildProcess, threading.Timer] = {}
        self._is_closed = False
        _by_name[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _checkers_named, (self._name, self._pickled_job, self._timeout)

    def check(self, pickled_config: bytes) -> Outcome:
        """The task that an executor runs."""
        with self._checker() as checker:
            try:
                checker.connection.send_bytes(pickled_config)
                if not checker.connection.poll(self._timeout):
                    return self._timed_out(checker)
                answer = checker.connection.recv()
            except (EOFError, OSError):
                reason = f"the process that checked this has crashed ({checker.cause_of_end()})"
                return _last_outcome(checker, reason)
            if isinstance(answer, ToolchainError):
                raise answer
            stdout, stderr = checker.take_output()
            return dataclasses.replace(answer, stdout=stdout, stderr=stderr)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for checker in self._busy:
                checker.kill()  # The thread that waits for it does the rest.
            idle = list(self._idle)
        for checker in idle:
            self._retire(checker)

    @contextlib.contextmanager
    def _checker(self) -> Iterator[ChildProcess]:
        checker, is_new = self._take()
        try:
            if is_new:
                self._hand_over_job(checker)
            yield checker
        except BaseException:
            checker.kill()
            raise
        finally:
            self._put_back(checker)

    def _take(self) -> tuple[ChildProcess, bool]:
        with self._lock:
            if self._is_closed:
                raise concurrent.futures.CancelledError
            waiting = next((checker for checker in self._idle if checker.is_running), None)
            if waiting:
                self._idle.pop(waiting).cancel()
            checker = waiting or ChildProcess(_SCRIPT, (), _environment())
            self._busy.add(checker)
            return checker, not waiting

    def _put_back(self, checker: ChildProcess) -> None:
        with self._lock:
            self._busy.remove(checker)
            if self._is_closed or not checker.is_running:
                checker.close()
                return
            timer = self._idle[checker] = threading.Timer(_IDLE_SECONDS, self._retire, [checker])
            timer.daemon = True
            timer.start()

    def _retire(self, checker: ChildProcess) -> None:
        with self._lock:
            if timer := self._idle.pop(checker, None):
                timer.cancel()
                checker.close()

    def _hand_over_job(self, checker: ChildProcess) -> None:
        try:
            checker.connection.send_bytes(self._pickled_job)
            refusal = checker.connection.recv()
        except (EOFError, OSError):
            reason = f"a sweep's process did not start ({checker.cause_of_end()})"
            last_words = _last_words(checker.take_output()[1])
            raise ToolchainError(": ".join(filter(None, [reason, last_words]))) from None
        if refusal:
            raise refusal

    def _timed_out(self, checker: ChildProcess) -> Outcome:
        os.kill(checker.pid, signal.SIGABRT)  # It prints where it is, even in native code.
        checker.connection.poll(_SECONDS_FOR_STACK)
        checker.kill()
        reason = f"the check was stopped after {self._timeout:g} s"
        return _last_outcome(checker, reason, "if it is only slow, raise `timeout`")


def _environment() -> dict[str, str]:
    path = os.pathsep.join(import_path())
    return os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def _last_outcome(checker: ChildProcess, reason: str, help: str | None = None) -> Outcome:
    stdout, stderr = checker.take_output()
    said, _, stack = stderr.partition(_STACK)
    stack = stack.encode().decode("unicode_escape", "replace")  # It escapes all but ASCII.
    frames = (Position(file, int(line)) for file, line in _FRAME.findall(stack))
    where = next((frame for frame in frames if is_users(frame.file)), None)
    notes = (Note(f"its last message was: {words}"),) if (words := _last_words(said)) else ()
    outcome = Outcome.not_checked(reason, where, help, notes)
    return dataclasses.replace(outcome, stdout=stdout, stderr=said)


def _last_words(stderr: str) -> str:
    return stderr.partition(_STACK)[0].strip().rpartition("\n")[2]


_by_name: weakref.WeakValueDictionary[str, Checkers] = weakref.WeakValueDictionary()
# A forked child must neither share nor stop its parent's processes.
os.register_at_fork(after_in_child=_by_name.clear)


def _checkers_named(name: str, pickled_job: bytes, timeout: float | None) -> Checkers:
    return _by_name.get(name) or Checkers(name, pickled_job, timeout)
