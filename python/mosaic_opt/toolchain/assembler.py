"""From a lowered kernel to PTX and a cubin."""

import os
import pathlib
import re
import subprocess
import tempfile

from mosaic_opt.results.errors import LOWERING_FAILED, KernelError, ToolchainError
from mosaic_opt.results.kernels import CompiledKernel, LoweredKernel
from mosaic_opt.results.resources import Limits, Resources
from mosaic_opt.toolchain.packages import find_ptxas
from mosaic_opt.toolchain.ptxas_report import resources_in
from mosaic_opt.toolchain.ptxas_tap import Assembly
from mosaic_opt.toolchain.workers import NativeResult, worker_for
from mosaic_passes import TARGETS, Diagnostic, Note
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.driver.catalog import SPILL_BUDGET
from mosaic_passes.rules.launch import feature_not_on_target
from mosaic_passes.rules.rule import Finding

_CAUSE = re.compile(r"LLVM ERROR: .*|\b(?:error|fatal) +: .*|(?<=error: ).*|Check failed.*")
_MAX_CAUSES = 3
_UNKNOWN_TO_LLVM = "is not a recognized processor"
_REFUSED_BY_PTXAS = re.compile(
    r"line (?P<line>\d+); error +: \w+ (?P<what>'[^'\n]+').*(?:requires|not supported on) \.target"
)
_REFUSED_BY_LLVM = re.compile(r"Cannot select: intrinsic %llvm\.nvvm\.(?P<what>[\w.]+)")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_LOC = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)")
_TARGET = re.compile(r"^\.target (\w+)", re.MULTILINE)


def to_ptx_and_host_code(kernel: LoweredKernel, arch: str) -> tuple[str, str]:
    """JAX's pipeline ends with ptxas, so the PTX is known to assemble."""
    result = _compile(kernel, arch)
    return result.stdout, result.host_code


def to_launchable(kernel: LoweredKernel, arch: str) -> tuple[str, str, Resources]:
    """Like `to_ptx_and_host_code`, with what ptxas has given each thread."""
    result = _compile(kernel, arch)
    return result.stdout, result.host_code, _binary(kernel, arch, result).resources


def to_binary(
    kernel: LoweredKernel, arch: str, max_spill_bytes: int | None = None
) -> CompiledKernel:
    compiled = _binary(kernel, arch, _compile(kernel, arch))
    if max_spill_bytes is not None and compiled.resources.spill_bytes > max_spill_bytes:
        raise _too_many_spills(kernel, compiled.resources, max_spill_bytes)
    return compiled


def _binary(kernel: LoweredKernel, arch: str, result: NativeResult) -> CompiledKernel:
    cubin, log = result.assembly or _assemble(kernel, result.stdout)
    resources = resources_in(
        log,
        smem_bytes=kernel.smem_bytes,
        tmem_columns=kernel.tmem_columns,
        threads=kernel.threads,
        arch=arch,
        limits=Limits.of(TARGETS[arch], kernel.threads),
        buffers=kernel.memory,
    )
    return CompiledKernel(kernel.name, result.stdout, cubin, resources, kernel.diagnostics)


def _compile(kernel: LoweredKernel, arch: str) -> NativeResult:
    result = worker_for(arch).compile(kernel.bytecode)
    if _UNKNOWN_TO_LLVM in result.stderr:
        raise ToolchainError(f"the LLVM in jaxlib does not know {arch}; install a newer JAX")
    if result.failure and not _ptxas_knows(arch):
        raise ToolchainError(
            f"{find_ptxas()} does not know {arch}; install a newer one, as with: pip install "
            "--upgrade nvidia-cuda-nvcc"
        )
    if result.failure:
        lacking = _not_on_target(kernel, result, arch)
        raise lacking or _failure(kernel, result.failure, result.stderr)
    return result


def _ptxas_knows(arch: str) -> bool:
    run = subprocess.run([find_ptxas(), "--help"], capture_output=True, text=True, check=False)
    return bool(run.returncode) or f"'{arch}'" in run.stdout


def _assemble(kernel: LoweredKernel, ptx: str) -> Assembly:
    """Runs ptxas again, for a worker that could not keep what the first run made."""
    with tempfile.TemporaryDirectory(prefix="mosaic-opt-") as folder:
        source, cubin = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        # For sm_120, JAX asks for the variant with all features, sm_120a.
        [variant] = _TARGET.findall(ptx)
        flags = [f"-arch={variant}", "--warn-on-spills", "--generate-line-info", "--verbose"]
        command = [str(find_ptxas()), source.name, "-o", cubin.name, *flags]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if run.returncode:
            raise _failure(kernel, "ptxas failed", run.stderr)
        return Assembly(cubin.read_bytes(), run.stderr)


def _too_many_spills(kernel: LoweredKernel, used: Resources, allowed: int) -> KernelError:
    message = (
        f"each thread spills {used.spill_store_bytes:,} bytes and loads {used.spill_load_bytes:,} "
        f"back, but at most {allowed:,} are allowed"
    )
    notes = (Note(f"ptxas has used {used.registers} registers for each thread"),)
    error = Diagnostic(
        SPILL_BUDGET.name, "error", message, *kernel.position, help=SPILL_BUDGET.help, notes=notes
    )
    return KernelError([*kernel.diagnostics, error])


def _not_on_target(kernel: LoweredKernel, result: NativeResult, arch: str) -> KernelError | None:
    """For an instruction that no rule has foreseen, as one in the author's own PTX may be."""
    log = f"{result.failure}\n{result.stderr}".replace("\\n", "\n")
    if refused := _REFUSED_BY_PTXAS.search(log):
        what, where = refused["what"], _origin(result.stdout, int(refused["line"]))
    elif refused := _REFUSED_BY_LLVM.search(log):
        what, where = refused["what"], None
    else:
        return None
    finding = Finding(f"the kernel uses {what}, which {arch} does not have")
    error = feature_not_on_target.RULE.diagnose(finding, where or kernel.position)
    return KernelError([*kernel.diagnostics, error])


def _origin(ptx: str, line: int) -> Position | None:
    """The source line that a line of PTX comes from."""
    files = dict(_FILE.findall(ptx))
    for file, row, column in reversed(_LOC.findall("\n".join(ptx.splitlines()[:line]))):
        if int(row) and os.path.isfile(path := files.get(file, "")):
            return Position.at_offset(path, int(row), int(column))
    return None


def _failure(kernel: LoweredKernel, summary: str, log: str) -> KernelError:
    found = _CAUSE.findall(f"{summary}\n{log}".replace("\\n", "\n"))
    causes = list(dict.fromkeys(cause for cause in found if "ptxas exited" not in cause))
    message = ": ".join([summary.partition("\n")[0], *causes[:_MAX_CAUSES]])
    error = Diagnostic(LOWERING_FAILED, "error", message, *kernel.position)
    return KernelError([*kernel.diagnostics, error])
