"""A `mosaic-opt` that is interrupted, killed or crashes. A named pipe holds it at a known point."""

import contextlib
import os
import pathlib
import select
import signal
import subprocess

import pytest

from support import programs
from support.kernels import plain

# Only a failing test waits this long.
PATIENCE = 120


@pytest.fixture
def start(tmp_path):
    """Starts the command, and returns once it has reached the input "pipe"."""
    programs.write(tmp_path, {"a.mlir": plain.add_one().capture(), "out/pipe.ptx": "precious"})
    (tmp_path / "temporary").mkdir()
    os.mkfifo(tmp_path / "pipe")

    def run(*arguments):
        # A background job would hand on an ignored SIGINT.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(
            [programs.command("mosaic-opt"), *arguments, "-o", "out"],
            cwd=tmp_path,
            env=programs.ENVIRONMENT | {"TMPDIR": str(tmp_path / "temporary")},
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        signal.signal(signal.SIGINT, previous)
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.enter_context(open(tmp_path / "pipe", "w"))  # noqa: SIM115
        return process

    with contextlib.ExitStack() as stack:
        yield run


def only_child(pid):
    lists = pathlib.Path(f"/proc/{pid}/task").glob("*/children")
    [child] = (int(child) for path in lists for child in path.read_text().split())
    return child


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "terminate"],
)
def test_a_signal_leaves_no_process_and_no_file(start, tmp_path, send, number):
    process = start("a.mlir", "pipe", "--emit=ptx")
    child = only_child(process.pid)
    worker = only_child(child)
    assert os.listdir(tmp_path / "temporary")
    send(process.pid, number)
    assert process.communicate(timeout=PATIENCE) == (None, "")
    assert process.returncode == 128 + number
    assert not any(os.path.exists(f"/proc/{pid}") for pid in (child, worker))
    assert not os.listdir(tmp_path / "temporary")
    assert set(os.listdir(tmp_path / "out")) <= {"a.ptx", "pipe.ptx"}
    assert (tmp_path / "out" / "pipe.ptx").read_text() == "precious"


def test_a_crash_is_one_files_error_and_the_orphaned_worker_cleans_up(start, tmp_path):
    (tmp_path / "empty.mlir").touch()
    process = start("a.mlir", "pipe", "empty.mlir", "--emit=ptx")
    child = only_child(process.pid)
    with open(os.pidfd_open(only_child(child))) as worker:
        os.kill(child, signal.SIGKILL)
        assert select.select([worker], [], [], PATIENCE)[0]
    assert not os.listdir(tmp_path / "temporary")
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "pipe: error: the compiler crashed (Killed)" in errors
    assert "empty.mlir: error: the input holds no operation" in errors
    assert (tmp_path / "out" / "a.ptx").exists()
