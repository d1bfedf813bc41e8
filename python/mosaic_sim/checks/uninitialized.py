"""Whether memory that nothing has written matters to a kernel.

Kernels read such memory and discard it, as with padding. So the kernel runs again with other values
there. If it ends otherwise, further runs narrow down the read that is to blame.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.findings import Checks, UninitializedMemory
from mosaic_sim.checks.monitor import Experiment, Monitor
from mosaic_sim.machine.memory import GlobalMemory, Memory
from mosaic_sim.ptx.errors import SimulationError
from mosaic_sim.ptx.syntax import Module, Special

Run = Callable[[GlobalMemory, Monitor], object]
# JAX's profiler reads this, and copies all of its SMEM, used or not, to the last output.
_PROFILER_START = Special("%globaltimer_lo")


class Ending(NamedTuple):
    # The buffers whose contents matter.
    results: Sequence[Memory]
    fault: SimulationError | None

    def differs_from(self, other: "Ending") -> bool:
        if self.fault or other.fault:
            return str(self.fault) != str(other.fault)
        return self.first_difference(other) is not None

    def first_difference(self, other: "Ending") -> tuple[str, int] | None:
        for mine, theirs in zip(self.results, other.results, strict=True):
            rows = np.arange(mine.capacity // 16)
            if len(found := np.flatnonzero(mine.peek(rows, 16) != theirs.peek(rows, 16))):
                return mine.name, int(found[0])
        return None


def attempt(run: Run, memory: GlobalMemory, monitor: Monitor) -> Ending:
    fault = None
    try:
        run(memory, monitor)
    except SimulationError as error:
        fault = error
    return Ending(memory.buffers, fault)


def _results(ending: Ending, module: Module) -> Ending:
    is_profiled = any(_PROFILER_START in i.operands for i in module.instructions)
    return ending._replace(results=ending.results[:-1]) if is_profiled else ending


def investigate(
    run: Run,
    initial: GlobalMemory,
    first: Ending,
    reads: dict[int, str],
    module: Module,
    checks: Checks,
) -> None:
    """`reads` are the instructions that read unwritten memory in the run that ended as `first`."""

    def with_other_values(pcs: Sequence[int]) -> Ending:
        return _results(attempt(run, initial.copy(), Monitor(checks, Experiment(set(pcs)))), module)

    first = _results(first, module)
    suspects = list(reads)
    if not (second := with_other_values(suspects)).differs_from(first):
        return
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        trials = ((half, with_other_values(half)) for half in halves)
        narrowed = next((trial for trial in trials if trial[1].differs_from(first)), None)
        if narrowed is None:
            break
        suspects, second = narrowed

    if fault := first.fault or second.fault:
        effect, note, site = "decides an address or a branch", f"here, {fault.message}", fault.site
    else:
        target = first.first_difference(second)
        assert target
        attempt(run, initial.copy(), monitor := Monitor(checks, Experiment(suspects, target)))
        effect, note, site = (
            f"reaches {target[0]}",
            f"it is stored here, at byte {target[1]}",
            monitor.last_writer,
        )
    message = (
        f"this reads a part of {reads[suspects[0]]} that nothing has written, and that {effect}"
    )
    finding = UninitializedMemory(message, [(note, site)] if site else [])
    checks.report(finding, module.instructions[suspects[0]].site)
