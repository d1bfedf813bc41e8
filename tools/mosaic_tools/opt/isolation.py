"""Does the work in a child process: MLIR's C++ can crash on an op that nobody foresaw."""

import atexit
import contextlib
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, NoReturn, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A child that is deep in C++ does not see a signal.
_SECONDS_TO_CLEAN_UP = 3


class Crash(NamedTuple):
    cause: str


def exit_cleanly_on_signals() -> None:
    """Makes a signal unwind the stack. Only the first does, so that none breaks off that."""

    def unwind(number: int, _frame: object) -> None:
        for other in _ENDING_SIGNALS:
            signal.signal(other, lambda *_: None)
        raise SystemExit(128 + number)

    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, unwind)


def isolated_map(
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result | Crash, None, None]:
    """One child takes the items in turn. After a crash, a new one takes the rest."""
    done = 0
    while done < len(items):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.close(reading)
            _serve(function, items[done:], writing)
        try:
            os.close(writing)
            with open(reading, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while done < len(items):
                    yield pickle.load(pipe)
                    done += 1
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            _end(child)
            raise
        if done < len(items):
            yield Crash(str(signal.strsignal(-status)) if status < 0 else f"exit status {status}")
            done += 1


def _serve(function: Callable[[Item], Result], items: Sequence[Item], pipe: int) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with open(pipe, "wb") as results:
            for item in items:
                pickle.dump(function(item), results)
                results.flush()
    except BrokenPipeError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        # The child must not return into its parent's code, yet it has workers to stop.
        try:
            atexit._run_exitfuncs()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _end(child: int) -> None:
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        while os.waitpid(child, os.WNOHANG)[0] == 0:
            # Repeated, since a signal can miss a main thread that blocks in a read.
            os.kill(child, signal.SIGKILL if time.monotonic() > deadline else signal.SIGTERM)
            time.sleep(0.01)
