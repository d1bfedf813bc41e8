"""One compiled kernel, run by the simulator on NumPy arrays."""

import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np

import mosaic_sim
from mosaic_opt.launch import padding_marks, run_faults
from mosaic_opt.launch.host_runtime import launch_of
from mosaic_opt.launch.profiling import Profiler
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_opt.results.resources import Resources
from mosaic_passes import Diagnostic, Note, Target
from mosaic_passes.core.diagnostics import has_errors
from mosaic_passes.rules.at_run_time import DEADLOCK, SKIPPED_PHASE
from mosaic_sim.engine.scheduler import Progress
from mosaic_sim.machine.memory import Elements
from mosaic_sim.ptx.elements import unpack
from mosaic_sim.ptx.types import Array

_SECONDS_BEFORE_PROGRESS = 2
_SETMAXNREG_IGNORED = re.compile(r"setmaxnreg\W* ignored")


class ArrayType(Protocol):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclasses.dataclass(eq=False, repr=False)
class SimulatedKernel:
    kernel: LoweredKernel
    target: Target
    results: Sequence[ArrayType]
    # By the index of a result, the operand whose buffer it is.
    aliases: Mapping[int, int]
    simulation: Simulation
    ptx: dataclasses.InitVar[str]
    host_code: str
    # By their index, the names of the operands that hold semaphores.
    semaphores: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # Without them, registers and TMEM hold no block back.
    resources: Resources | None = None

    def __post_init__(self, ptx: str) -> None:
        with self._diagnosing(None):
            self._program = mosaic_sim.Program(padding_marks.unmarked(ptx))
        profile, padding = self.simulation.profile, padding_marks.shares_by_line(ptx)
        self._profiler = profile and Profiler(profile, self.kernel, padding)
        self._can_start_early = "griddepcontrol.wait" in ptx

    def __call__(self, *operands: Array) -> list[Array]:
        checks = run_faults.checks_for(self.kernel) if self.simulation.checks else None
        profiler = self._profiler
        counting = profiler.counting(self._program) if profiler else contextlib.nullcontext()
        with self._diagnosing(checks), counting:
            results = self.simulation.last_results = self._run(operands, checks)
        return results

    def _run(self, operands: Sequence[Array], checks: mosaic_sim.Checks | None) -> list[Array]:
        self._stop_if_cancelled()
        memory = mosaic_sim.GlobalMemory()
        names = [self.semaphores.get(i) or _name("input", i, x) for i, x in enumerate(operands)]
        are_kept = [i not in self.aliases.values() for i in range(len(operands))]
        inputs = [
            memory.allocate(name, _size(x), _to_bytes(x), _elements(x), is_read_only=is_kept)
            for name, x, is_kept in zip(names, operands, are_kept, strict=True)
        ]
        outputs = [
            inputs[self.aliases[i]]
            if i in self.aliases
            else memory.allocate(_name("output", i, result), _size(result), None, _elements(result))
            for i, result in enumerate(self.results)
        ]
        if checks:
            checks.read_only = [address for address in inputs if address not in outputs]
            checks.previous_results = self._previous_results(operands, inputs)
        sizes = self._program.parameter_sizes
        launch = launch_of(self.host_code, inputs + outputs, sizes, self.target.sm_count)
        if self.resources:
            launch = _with_resources(launch, self.resources)
        with self._progress(math.prod(launch.grid)) as report:
            self._program.run(
                launch,
                memory,
                step_limit=self.simulation.step_limit,
                lockstep=self.simulation.lockstep,
                progress=report,
                checks=checks,
                exact_mma=self.simulation.exact_mma,
                workers=self.simulation.workers,
            )
        return [
            _from_bytes(memory.locate(address)[0].bytes[: _size(result)], result)
            for address, result in zip(outputs, self.results, strict=True)
        ]

    def _previous_results(self, operands: Sequence[Array], inputs: list[int]) -> list[list[int]]:
        """XLA does not say which kernel an operand comes from, so the values have to."""
        return [
            [address for address, x in zip(inputs, operands, strict=True) if _equal(x, result)]
            for result in (self.simulation.last_results if self._can_start_early else ())
        ]

    def _stop_if_cancelled(self) -> None:
        if self.simulation.cancelled.is_set():
            raise InterruptedError("the simulation was cancelled")

    @contextlib.contextmanager
    def _progress(self, blocks: int) -> Iterator[Progress]:
        with contextlib.ExitStack() as stack:
            bar = None
            if sys.stderr and sys.stderr.isatty():
                from tqdm import tqdm

                bar = tqdm(
                    desc=f"simulating {self.kernel.name}",
                    total=blocks,
                    unit="block",
                    delay=_SECONDS_BEFORE_PROGRESS,
                    miniters=0,
                    leave=False,
                )
                stack.enter_context(bar)

            def report(finished: int, total: int) -> None:
                self._stop_if_cancelled()
                if bar is not None:
                    bar.update(finished - bar.n)

            yield report

    @contextlib.contextmanager
    def _diagnosing(self, checks: mosaic_sim.Checks | None) -> Iterator[None]:
        fault = None
        try:
            yield
        except mosaic_sim.SimulationError as error:
            fault = error
        found = run_faults.diagnose(checks.findings if checks else [], fault, self.kernel)
        found = _without_repeated_hang(self.simulation.rules.apply(found))
        if has_errors(found):
            raise KernelError([*self.kernel.diagnostics, *found]) from fault
        for warning in found:
            self.simulation.report(warning)


def _without_repeated_hang(found: list[Diagnostic]) -> list[Diagnostic]:
    """A wait that hangs because it has missed a phase is one error. A fault comes last."""
    if not found or (hang := found[-1]).rule != DEADLOCK.name:
        return found
    for index, cause in enumerate(found):
        is_here = (cause.file, cause.line) == (hang.file, hang.line)
        if is_here and (cause.rule, cause.severity) == (SKIPPED_PHASE.name, "error"):
            notes = *cause.notes, Note("in this run, that ends in a deadlock"), *hang.notes
            return [*found[:index], dataclasses.replace(cause, notes=notes), *found[index + 1 : -1]]
    return found


def _with_resources(launch: mosaic_sim.Launch, used: Resources) -> mosaic_sim.Launch:
    ignores = any(_SETMAXNREG_IGNORED.search(advisory.message) for advisory in used.advisories)
    return dataclasses.replace(
        launch, registers=used.registers, tmem_columns=used.tmem_columns, ignores_setmaxnreg=ignores
    )


def _name(role: str, index: int, array: ArrayType | Array) -> str:
    return f"{role} {index} ({array.dtype}{list(array.shape)})"


def _bits(dtype: np.dtype[Any]) -> int:
    for info in (ml_dtypes.iinfo, ml_dtypes.finfo):
        with contextlib.suppress(ValueError):
            if info(dtype).bits in (1, 2, 4):
                return info(dtype).bits
    return 8 * dtype.itemsize


def _elements(array: ArrayType | Array) -> Elements:
    return Elements(tuple(array.shape), _bits(array.dtype))


def _size(array: ArrayType | Array) -> int:
    return -(-math.prod(array.shape) * _bits(array.dtype) // 8)


def _to_bytes(array: Array) -> Array:
    """On the GPU, XLA packs elements of less than a byte, the first into the low bits."""
    data, bits = np.ascontiguousarray(array).reshape(-1).view(np.uint8), _bits(array.dtype)
    if bits >= 8:
        return data
    codes = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(codes, bitorder="little")


def _equal(one: Array, other: Array) -> bool:
    """A reshape between two kernels moves no data."""
    return np.array_equal(_to_bytes(one), _to_bytes(other))


def _from_bytes(data: Array, result: ArrayType) -> Array:
    if (bits := _bits(result.dtype)) < 8:
        data = unpack(data, bits)[: math.prod(result.shape)]
    if result.dtype == bool:
        data = data != 0
    return data.view(result.dtype).reshape(result.shape)
