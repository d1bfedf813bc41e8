"""Runs a worker's script, and leaves nothing behind if the process that started it is killed.

    python lifeline.py FOLDER SCRIPT ARGUMENT...

Standard input is a pipe from that process, which never writes to it.
"""

import contextlib
import os
import runpy
import shutil
import signal
import sys
import threading


def _end_with_parent(folder: str) -> None:
    os.read(0, 1)
    # A ptxas that still runs may add a file while the folder is being emptied.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _, folder, *sys.argv = sys.argv
    watcher = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    watcher.start()
    with contextlib.suppress(ConnectionError):
        runpy.run_path(sys.argv[0], run_name="__main__")
    # The script has lost its parent, and the watcher is about to.
    watcher.join()
