"""Child processes that answer requests, and are replaced when they crash or hang.

Requests and answers are lines of JSON. This file needs only the standard library.
"""

import contextlib
import json
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading

# Importing JAX and finding a GPU do not count against a request's time limit.
_SECONDS_TO_START = 300
# JAX's caches grow with each kernel.
_REQUESTS_PER_CHILD = 250


class ChildLost(Exception):
    """`args` are "hang" or "crash", and the details."""


class Child:
    """Runs `command`, which calls `serve`. It starts on demand, and again after it was lost."""

    def __init__(self, command, environment=None):
        self._command, self._environment = command, environment
        self._process, self._requests = None, 0

    def ask(self, request, time_limit):
        if self._requests >= _REQUESTS_PER_CHILD:
            self.stop()
        if self._process is None:
            self._start()
        self._requests += 1
        with contextlib.suppress(BrokenPipeError):  # The missing answer tells of it.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return self._answer(time_limit)

    def kill(self):
        """Safe from any thread."""
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self):
        if self._process:
            self.kill()
            with contextlib.suppress(BrokenPipeError):
                self._resources.close()
        self._process, self._requests = None, 0

    def _start(self):
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = stack.enter_context(
                subprocess.Popen(self._command, env=self._environment, process_group=0, **pipes)
            )
            self._resources = stack.pop_all()
        self._answer(_SECONDS_TO_START)

    def _answer(self, time_limit):
        if not select.select([self._process.stdout], [], [], time_limit)[0]:
            self.stop()
            raise ChildLost("hang", f"no answer within {time_limit:g} s")
        if line := self._process.stdout.readline():
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        last_words = self._log.read()[-2000:].decode(errors="replace").strip()
        details = f"the process ended with status {self._process.returncode}\n{last_words}"
        self.stop()
        raise ChildLost("crash", details)


def serve(answer):
    """The child's side. Whatever else it prints goes to standard error."""
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        print(json.dumps("ready"), file=answers)
        for line in sys.stdin:
            print(json.dumps(answer(json.loads(line))), file=answers)


def ask_all(command, requests, jobs, time_limit):
    """Yields each request with its answer, or with a `ChildLost`, as they come."""
    waiting, answered, closing = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()
    for request in requests:
        waiting.put(request)

    def work(child):
        with contextlib.suppress(queue.Empty):
            while not closing.is_set():
                request = waiting.get_nowait()
                try:
                    answered.put((request, child.ask(request, time_limit)))
                except ChildLost as lost:
                    answered.put((request, lost))
                except Exception as error:
                    answered.put((request, ChildLost("crash", repr(error))))
        child.stop()

    children = [Child(command) for _ in range(jobs)]
    threads = [threading.Thread(target=work, args=(child,), daemon=True) for child in children]
    for thread in threads:
        thread.start()
    try:
        for _ in requests:
            yield answered.get()
    finally:
        closing.set()
        for child in children:
            child.kill()
        for thread in threads:
            thread.join(5)
