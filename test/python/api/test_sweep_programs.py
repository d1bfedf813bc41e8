"""Sweeps in whole programs: on executors with processes, under mosaic-run, and interrupted."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from support import programs

pytestmark = pytest.mark.slow

SPACE = """
import dataclasses, os
import jax, mosaic_opt
from support import programs

@dataclasses.dataclass
class Config:
    kind: str

def build(config):
    if config.kind == "crash":
        os.abort()
    return {"valid": programs.double, "large": lambda x: programs.too_much_smem()}[config.kind]

def show(**settings):
    space = map(Config, ["valid", "large", "crash"])
    print(*(row.rule for row in mosaic_opt.sweep(build, space, programs.X, **settings)))
"""
RULES = "None smem-budget not-checked\n"


def run(folder, source, command="python"):
    programs.write(folder, {"script.py": source})
    done = programs.run(folder, command, "script.py", PYTHONPATH=os.pathsep.join(sys.path))
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_crash_leaves_a_pool_of_processes_whole_and_the_checkers_end(tmp_path):
    main = """
        import concurrent.futures, time, psutil
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            show(executor=pool)
            mosaic_opt.sweep(build, [Config("valid")], programs.X, executor=pool)
            worker = psutil.Process(pool.submit(os.getpid).result())
            assert worker.children()
            while worker.children():
                time.sleep(0.1)
    """
    assert run(tmp_path, SPACE + textwrap.dedent(main)) == RULES


def test_a_sweep_runs_on_a_dask_cluster(tmp_path):
    main = """
        from dask.distributed import Client, LocalCluster
        if __name__ == "__main__":
            with (
                LocalCluster(
                    n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                ) as cluster,
                Client(cluster) as client,
            ):
                before = client.run(os.getpid)
                show(executor=client.get_executor())
                assert client.run(os.getpid) == before
    """
    assert run(tmp_path, SPACE + textwrap.dedent(main)) == RULES


def test_under_mosaic_run_a_script_without_a_guard_sees_its_gpu_and_its_modules(tmp_path):
    programs.write(tmp_path, {"beside.py": "import jax\nBACKEND = jax.default_backend()"})
    script = """
        import beside, mosaic_opt
        from support import programs
        build = lambda backend: programs.double if beside.BACKEND == backend else None
        print(*(row.ok for row in mosaic_opt.sweep(build, ["gpu", "cpu"], programs.X)))
    """
    assert run(tmp_path, script, "mosaic-run") == "True False\n"


def test_a_module_that_a_checker_cannot_import_ends_the_sweep(tmp_path):
    programs.write(tmp_path, {"once.py": "open('imported', 'x').close()\ndef build(config): ..."})
    script = """
        import mosaic_opt, once, psutil
        try:
            mosaic_opt.sweep(once.build, range(1000))
        except mosaic_opt.ToolchainError as error:
            print(error, psutil.Process().children())
    """
    output = run(tmp_path, script)
    assert "cannot load `build`: FileExistsError" in output
    assert output.endswith("[]\n")


@pytest.mark.parametrize("signal_", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_process_or_file_outlives_an_interrupted_sweep(tmp_path, signal_):
    script = """
        import ctypes, mosaic_opt, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hang(config):
            open("hanging", "w").close()
            ctypes.PyDLL(None).sleep(1000)
        mosaic_opt.sweep(hang, range(100))
    """
    programs.write(tmp_path, {"script.py": script})
    (temporary := tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.DEVNULL,
    ) as program:
        try:
            wait_until(lambda: (tmp_path / "hanging").exists())
            started = psutil.Process(program.pid).children(recursive=True)
            program.send_signal(signal_)
            assert program.wait(60) == -signal_
        finally:
            program.kill()
    assert len(started) >= 2  # A checker and its compiler.
    wait_until(lambda: not any(map(is_alive, started)))
    assert list(temporary.iterdir()) == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
