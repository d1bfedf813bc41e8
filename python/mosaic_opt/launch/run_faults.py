"""Between the simulator's checks and diagnostics at Python lines."""

import dataclasses
from collections.abc import Sequence

import mosaic_sim
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_opt.results.mgpu_helps import reworded
from mosaic_opt.toolchain.packages import is_part_of_jax
from mosaic_passes import Diagnostic, Note
from mosaic_passes.analysis.footprints import Footprints
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.driver.catalog import CATALOG
from mosaic_passes.rules.at_run_time import UNFENCED_REFILL, UNFINISHED_COPY
from mosaic_sim.checks.findings import Finding, Regions

# What the PTX names for an op without a location.
NO_FILE = "<unknown>"
_BUILT_TOO_EARLY = Note(
    "this is where the kernel is called; to get the line of the statement, call as_gpu_kernel "
    "inside the function that is simulated, or under SimulatedGpu"
)


def checks_for(kernel: LoweredKernel) -> mosaic_sim.Checks:
    if kernel.buffers is None:
        return mosaic_sim.Checks()
    smem, tmem, barriers, futile_loads = kernel.buffers
    checks = mosaic_sim.Checks(_regions(smem), _regions(tmem), _regions(barriers))
    for where, buffer in futile_loads:
        message = f"this reads {buffer}, but nothing in the kernel writes it"
        finding = Finding("uninitialized-memory", message)
        checks.report(finding, mosaic_sim.Site("", 0, where.file, where.line, where.offset))
    return checks


def diagnose(
    findings: Sequence[mosaic_sim.SimulationError],
    fault: mosaic_sim.SimulationError | None,
    kernel: LoweredKernel,
) -> list[Diagnostic]:
    """`fault` is what stopped the run. The findings come first, since they may be its cause."""
    found = []
    for finding in (_diagnostic(finding, kernel) for finding in findings):
        if not _is_shipped(finding):
            found.append(finding)
        elif finding.rule not in (UNFINISHED_COPY.name, UNFENCED_REFILL.name):
            found.append(dataclasses.replace(finding, severity="warning"))
    return [*found, _diagnostic(fault, kernel)] if fault else found


def _is_shipped(finding: Diagnostic) -> bool:
    """Users cannot mend the kernels that come with JAX, and those are known to work."""
    files = {finding.file, *(note.file for note in finding.notes)} - {None}
    return bool(files) and all(file and is_part_of_jax(file) for file in files)


def _diagnostic(error: mosaic_sim.SimulationError, kernel: LoweredKernel) -> Diagnostic:
    notes = [Note(message, *position_at(site)) for message, site in error.notes]
    if error.site and error.site.text and not notes:
        who = f"in {error.threads}, at" if error.threads else "at"
        notes.append(Note(f"{who} line {error.site.ptx_line} of the PTX: {error.site.text}"))
    if error.because:
        notes.append(Note(f"by the PTX ISA, {error.because}"))
    where = position_at(error.site) if error.site else Position()
    if not where.file:
        where = kernel.position
        notes += [] if kernel.has_lines else [_BUILT_TOO_EARLY]
    rule = CATALOG[error.rule]
    remedy = error.help or rule.help
    remedy = reworded(remedy) if kernel.is_plain else remedy
    return Diagnostic(
        rule.name, rule.severity, error.message, *where, help=remedy, notes=tuple(notes)
    )


def position_at(site: mosaic_sim.Site) -> Position:
    if site.file in (None, NO_FILE):
        return Position()
    return Position.at_offset(site.file, site.line, site.column or 0)


def _regions(footprints: Footprints) -> Regions:
    return {
        (where.file, where.line, where.offset): [mosaic_sim.Region(*each) for each in buffers]
        for where, buffers in footprints.items()
    }
