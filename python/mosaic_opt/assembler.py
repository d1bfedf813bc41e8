"""From a lowered kernel to PTX and a cubin."""

import pathlib
import re
import subprocess
import tempfile

from mosaic_opt.errors import LOWERING_FAILED, KernelError
from mosaic_opt.results import CompiledKernel, LoweredKernel, Resources
from mosaic_opt.toolchain import find_ptxas
from mosaic_opt.workers import worker_for
from mosaic_passes import Diagnostic

_CAUSE = re.compile(r"LLVM ERROR: .*|\b(?:error|fatal) +: .*|(?<=error: ).*|Check failed.*")
_MAX_CAUSES = 3
_TARGET = re.compile(r"^\.target (\w+)", re.MULTILINE)


def to_ptx(kernel: LoweredKernel, arch: str) -> str:
    """The kernel's PTX. JAX's pipeline ends with ptxas, so the PTX is known to assemble."""
    return to_ptx_and_host_code(kernel, arch)[0]


def to_ptx_and_host_code(kernel: LoweredKernel, arch: str) -> tuple[str, str]:
    result = worker_for(arch).compile(kernel.bytecode)
    if result.failure:
        raise _failure(kernel, result.failure, result.stderr)
    return result.stdout, result.host_code


def to_binary(kernel: LoweredKernel, arch: str) -> CompiledKernel:
    ptx = to_ptx(kernel, arch)
    # The plugin keeps its own cubin to itself.
    with tempfile.TemporaryDirectory(prefix="mosaic-opt-") as folder:
        source, cubin = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        # For sm_120, JAX asks for the variant with all features, sm_120a.
        [variant] = _TARGET.findall(ptx)
        flags = [f"-arch={variant}", "--generate-line-info", "--verbose"]
        command = [str(find_ptxas()), *flags, source.name, "-o", cubin.name]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if run.returncode:
            raise _failure(kernel, "ptxas failed", run.stderr)
        binary = cubin.read_bytes()

    def reported(what: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {what}", run.stderr)), default=0)

    resources = Resources(
        registers=reported("registers"),
        spill_store_bytes=reported("bytes spill stores"),
        spill_load_bytes=reported("bytes spill loads"),
        smem_bytes=kernel.smem_bytes,
        tmem_columns=kernel.tmem_columns,
    )
    return CompiledKernel(kernel.name, ptx, binary, resources, kernel.diagnostics)


def _failure(kernel: LoweredKernel, summary: str, log: str) -> KernelError:
    found = _CAUSE.findall(f"{summary}\n{log}".replace("\\n", "\n"))
    causes = list(dict.fromkeys(cause for cause in found if "ptxas exited" not in cause))
    message = ": ".join([summary.partition("\n")[0], *causes[:_MAX_CAUSES]])
    error = Diagnostic(LOWERING_FAILED, "error", message, *kernel.position)
    return KernelError([*kernel.diagnostics, error])
