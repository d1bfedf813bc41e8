"""The script that starts a checker.

    python checker_process.py SOCKET

It prepares for a crash, and for the parent's end, before it takes the time to import JAX.
"""

import contextlib
import faulthandler
import fcntl
import gc
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection


def _end_with_parent() -> None:
    """Has the system kill this group when standard input ends. A thread could not, in a hang."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    _end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    os.set_inheritable(socket := int(sys.argv.pop()), False)
    gc.disable()  # JAX's modules stay to the end, so no collection needs to look at them.
    from mosaic_opt.api.sweep.serving import serve

    gc.freeze()
    gc.enable()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(socket))
