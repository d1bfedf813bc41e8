"""Runs JAX's native pipeline in other processes, one for each architecture.

The CUDA plugin fixes ptxas's target at its first compile, prints PTX only to file descriptor
1, and aborts on some invalid kernels. None of that may touch the caller's process.
"""

import atexit
import contextlib
import dataclasses
import os
import pathlib
import re
import shutil
import tempfile
import threading

from mosaic_opt.results.errors import ToolchainError
from mosaic_opt.toolchain.child_process import ChildProcess
from mosaic_opt.toolchain.packages import find_toolchain
from mosaic_opt.toolchain.ptxas_tap import Assembly, PtxasTap
from mosaic_passes import TARGETS

# The plugin never frees a kernel that it has compiled.
_JOBS_PER_PROCESS = 200
_INHERITED_SETTINGS = ("MOSAIC_GPU_", "JAX_", "XLA_")
_SCRIPT = pathlib.Path(__file__).with_name("worker_process.py")
_HOST_CODE = re.compile(r"^(?=; ModuleID = )", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class NativeResult:
    # None if the kernel compiled.
    failure: str | None
    stdout: str
    stderr: str
    # The LLVM IR that prepares the launch. It is not part of `stdout`, which is the PTX.
    host_code: str = ""
    # None if the worker could not keep it.
    assembly: Assembly | None = None


class Worker:
    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._lock = threading.Lock()
        self._process: ChildProcess | None = None
        self._resources = contextlib.ExitStack()

    def start(self) -> None:
        """Lets the process load the plugin while the caller does something else."""
        if self._lock.acquire(blocking=False):
            try:
                self._ensure_running()
            finally:
                self._lock.release()

    def compile(self, bytecode: bytes) -> NativeResult:
        with self._lock:
            process = self._ensure_running()
            try:
                result = self._exchange(process, bytecode)
            except BaseException:
                self.stop()
                raise
            self._jobs += 1
            if self._jobs == _JOBS_PER_PROCESS:
                self.stop()
            return result

    def stop(self) -> None:
        self._process = None
        self._resources.close()

    def _ensure_running(self) -> ChildProcess:
        if self._process and self._process.is_running:
            return self._process
        self.stop()
        try:
            self._process = self._spawn()
        except BaseException:
            self.stop()
            raise
        return self._process

    def _spawn(self) -> ChildProcess:
        ptxas, plugin, runtime, _ = find_toolchain()
        folder = tempfile.mkdtemp(prefix="mosaic-opt-")
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self._tap = PtxasTap(ptxas, folder)
        ptxas = self._tap.ptxas
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED_SETTINGS)}
        environment |= {
            "TF_CPP_MIN_LOG_LEVEL": "1",
            "MOSAIC_GPU_RUNTIME_LIB_PATH": str(runtime),
            "MOSAIC_GPU_CUDA_ROOT": self._tap.cuda_root,
            "MOSAIC_GPU_DUMP_PTX": "1",
            "MOSAIC_GPU_DUMP_HOST_LLVM": "1",
            # Unless both point at the wheel, a system CUDA wins.
            "CUDA_HOME": self._tap.cuda_root,
            "CUDA_ROOT": self._tap.cuda_root,
            "PATH": os.pathsep.join([str(ptxas.parent), os.environ.get("PATH", os.defpath)]),
            "TMPDIR": folder,
        }
        self._jobs = 0
        process = ChildProcess(_SCRIPT, [plugin, *TARGETS[self._arch].capability], environment)
        self._resources.callback(process.close)
        return process

    def _exchange(self, process: ChildProcess, bytecode: bytes) -> NativeResult:
        if self._jobs == 0:
            try:
                process.connection.recv()
            except (EOFError, OSError):
                process.cause_of_end()
                last_words = process.take_output()[1].strip().rpartition("\n")[2]
                raise ToolchainError(f"JAX's CUDA plugin did not start: {last_words}") from None
            process.take_output()
        try:
            process.connection.send_bytes(bytecode)
            failure = process.connection.recv()
        except (EOFError, OSError):
            failure = f"the native compiler crashed ({process.cause_of_end()})"
        stdout, stderr = process.take_output()
        ptx, *host_code = _HOST_CODE.split(stdout, maxsplit=1)
        return NativeResult(failure, ptx, stderr, "".join(host_code), self._tap.take(ptx))


_workers: dict[str, Worker] = {}


def worker_for(arch: str) -> Worker:
    return _workers.setdefault(arch, Worker(arch))


@atexit.register
def _stop_all() -> None:
    for worker in list(_workers.values()):
        worker.stop()


# A forked child must neither share nor stop its parent's processes.
os.register_at_fork(after_in_child=_workers.clear)
