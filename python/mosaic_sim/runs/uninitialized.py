"""Whether memory that nothing has written matters to a kernel.

Kernels read such memory and discard it, as with padding. So the kernel runs again with other values
there. If it ends otherwise, further runs narrow down the read that is to blame.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.checks.outputs import check_output
from mosaic_sim.machine.memory import GlobalMemory, Memory
from mosaic_sim.ptx.errors import SimulationError, Unsupported
from mosaic_sim.ptx.syntax import Special
from mosaic_sim.runs.grid import Grid
from mosaic_sim.runs.jobs import Job, Outcome

_RULE = "uninitialized-memory"
# JAX's profiler reads these, and copies all of its SMEM, used or not, to a last, flat output.
_PROFILER_READS = Special("%globaltimer_lo"), Special("%smid")
# A read that comes too early or strays from its buffer has been reported as that.
_EXPLAINING = ("race", "outside-buffer")
# In bytes. A comparison takes as much memory again.
_COMPARED_AT_ONCE = 1 << 20


class _Trial(NamedTuple):
    """A run with other values."""

    outcome: Outcome
    # The index of a buffer and an offset, at which it first differs from the real run.
    difference: tuple[int, int] | None


def conclude(grid: Grid, job: Job, memory: GlobalMemory, outcome: Outcome, checks: Checks) -> None:
    """Gives `checks` the findings of the run that has left `memory`, and what follows from it."""
    flow, known = grid.source.flow, len(checks.findings)
    for finding in outcome.findings:
        assert finding.site
        checks.report(finding, finding.site, finding.threads, finding.because, finding.about)
    results = _results(memory.buffers, flow)
    suspects = _unexplained(outcome, flow, checks.findings[known:])
    if suspects and not isinstance(outcome.fault, Unsupported):
        _investigate(grid, job, results, outcome, suspects, checks)
    # Where the IR already shows such a read, LLVM has dropped it, and the stores of its value.
    if not outcome.fault and not any(finding.rule == _RULE for finding in checks.findings[:known]):
        for index in (index for index in range(len(results)) if index in outcome.written):
            store = outcome.last_stores.get(index)
            site = None if store is None else flow.module.instructions[store].site
            check_output(checks, results[index], outcome.written[index], site)


def _unexplained(
    outcome: Outcome, flow: Dataflow, findings: Sequence[SimulationError]
) -> list[int]:
    explained = {
        site.source_line
        for finding in findings
        for site in (finding.site, *(other for _, other in finding.notes))
        if site and finding.rule in _EXPLAINING
    }
    sites = {pc: flow.module.instructions[pc].site for pc in outcome.unwritten_reads}
    return [pc for pc, site in sites.items() if site.source_line not in explained]


def _results(buffers: Sequence[Memory], flow: Dataflow) -> Sequence[Memory]:
    """Without the profiler's trace."""
    trace, instructions = buffers[-1].elements if buffers else None, flow.module.instructions
    is_flat = trace is not None and len(trace.shape) == 1 and trace.bits == 32
    if is_flat and all(any(read in i.operands for i in instructions) for read in _PROFILER_READS):
        return buffers[:-1]
    return buffers


def _investigate(
    grid: Grid,
    job: Job,
    results: Sequence[Memory],
    first: Outcome,
    suspects: list[int],
    checks: Checks,
) -> None:
    """`suspects` are the pcs of reads in the run that has left `results`."""

    def with_other_values(pcs: Sequence[int], watched: tuple[int, int] | None = None) -> _Trial:
        other = job._replace(checks=None, counts=False, altered=frozenset(pcs), watched=watched)
        with contextlib.closing(grid.snapshot.open()) as memory:
            return _Trial(grid.run(other, memory), _first_difference(results, memory.buffers))

    def differs(other: _Trial) -> bool:
        if first.fault or other.outcome.fault:
            return str(first.fault) != str(other.outcome.fault)
        return other.difference is not None

    if not differs(second := with_other_values(suspects)):
        return
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        trials = ((half, with_other_values(half)) for half in halves)
        narrowed = next((trial for trial in trials if differs(trial[1])), None)
        if narrowed is None:
            break
        suspects, second = narrowed

    if fault := first.fault or second.outcome.fault:
        effect, note = "decides an address or a branch", f"here, {fault.message}"
        sites = [fault.site] if fault.site else []
    else:
        assert second.difference
        index, offset = second.difference
        sites = with_other_values(suspects, second.difference).outcome.writers
        effect, note = f"reaches {results[index].name}", f"it is stored here, at byte {offset}"
    memory = first.unwritten_reads[suspects[0]]
    message = f"this reads a part of {memory} that nothing has written, and that {effect}"
    finding = Finding(_RULE, message, [(note, site) for site in sites[-1:]])
    checks.report(finding, grid.source.flow.module.instructions[suspects[0]].site)


def _first_difference(ours: Sequence[Memory], theirs: Sequence[Memory]) -> tuple[int, int] | None:
    for index, buffer in enumerate(ours):
        for start in range(0, buffer.capacity, _COMPARED_AT_ONCE):
            part = slice(start, start + _COMPARED_AT_ONCE)
            if (differs := buffer.bytes[part] != theirs[index].bytes[part]).any():
                return index, start + int(np.argmax(differs))
    return None
