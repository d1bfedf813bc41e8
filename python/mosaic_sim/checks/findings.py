"""What the checks are told, and what they report."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mosaic_sim.ptx.errors import SimulationError, Site


class Finding(SimulationError):
    """A hazard that does not stop the run. `rule` names its entry in the reference of rules."""

    def __init__(self, rule: str, message: str, notes: Iterable[tuple[str, Site]] = ()) -> None:
        super().__init__(message, notes)
        self.rule, self.args = rule, (rule, message)


class Region(NamedTuple):
    """A buffer: bytes from the start of dynamic shared memory, or columns of tensor memory."""

    start: int
    end: int
    name: str
    # "A" or "B", if the statement is an MMA that names it as that operand.
    factor: str | None = None
    # Only a load that LLVM has merged into the statement may reach it.
    is_borrowed: bool = False


SourcePosition = tuple[str | None, int | None, int | None]
# By the source position of a statement: all the buffers that it may access.
Regions = Mapping[SourcePosition, Sequence[Region]]


@dataclasses.dataclass
class Checks:
    """Turns the checks on for a run, which adds to `findings` and carries on."""

    shared_buffers: Regions = dataclasses.field(default_factory=dict)
    tensor_buffers: Regions = dataclasses.field(default_factory=dict)
    barriers: Regions = dataclasses.field(default_factory=dict)
    findings: list[SimulationError] = dataclasses.field(default_factory=list)
    # The addresses of the buffers that the kernel is not meant to write.
    read_only: Sequence[int] = ()
    # For each result of the kernel that ran last: the addresses of the buffers that equal it.
    previous_results: Sequence[Sequence[int]] = ()
    _seen: set[tuple[object, ...]] = dataclasses.field(default_factory=set, init=False, repr=False)

    def report(
        self,
        finding: SimulationError,
        site: Site,
        threads: str | None = None,
        because: str | None = None,
        about: str | None = None,
    ) -> None:
        """Keeps one finding of a kind for each set of source lines, and for what it is `about`."""
        sites = (site, *(other for _, other in finding.notes))
        key = finding.rule, about, frozenset(each.source_line for each in sites)
        if key not in self._seen:
            self._seen.add(key)
            finding.site, finding.threads = site, threads
            finding.because, finding.about = because, about
            self.findings.append(finding)
