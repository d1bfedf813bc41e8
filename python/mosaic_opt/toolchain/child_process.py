"""A Python script in a process of its own, whose crash is an answer like any other."""

import contextlib
import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO


class ChildProcess:
    """The script's last argument is the descriptor of its end of `connection`.

    Its standard input is a pipe that nothing writes to, and whose end tells it that the parent is
    gone. It leads a session, so Ctrl-C reaches only the parent, which decides what to stop.
    """

    def __init__(
        self, script: pathlib.Path, arguments: Iterable[object], environment: Mapping[str, str]
    ) -> None:
        with contextlib.ExitStack() as files:
            self.connection, theirs = multiprocessing.Pipe()
            files.enter_context(self.connection)
            with theirs:
                self._stdout = files.enter_context(tempfile.TemporaryFile(buffering=0))
                self._stderr = files.enter_context(tempfile.TemporaryFile(buffering=0))
                self._process = subprocess.Popen(
                    [sys.executable, "-P", script, *map(str, arguments), str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=self._stdout,
                    stderr=self._stderr,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,
                )
            files.enter_context(self._process)  # Closes its standard input, and waits for it.
            self._files = files.pop_all()
        _children.add(self)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def take_output(self) -> tuple[str, str]:
        """What it has written to standard output and standard error since the last call."""
        return _drain(self._stdout), _drain(self._stderr)

    def cause_of_end(self) -> str:
        """Waits for that."""
        status = self._process.wait()
        return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"

    def kill(self) -> None:
        """With all that it has started, such as ptxas. Any thread may call this."""
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        with self._files:
            self.kill()

    def _disown(self) -> None:
        self._process.returncode = 0  # It is not ours to kill or to wait for.
        self._files.close()


def _drain(file: IO[bytes]) -> str:
    """Empties `file`. The child shares its position."""
    file.seek(0)
    text = file.read().decode(errors="replace")
    file.seek(0)
    file.truncate()
    return text


_children: weakref.WeakSet[ChildProcess] = weakref.WeakSet()


def _disown_all() -> None:
    """A fork's copies of the pipes would keep the processes alive."""
    for child in list(_children):
        child._disown()


os.register_at_fork(after_in_child=_disown_all)
