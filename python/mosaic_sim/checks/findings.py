"""What the checks are told, and what they report."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mosaic_sim.ptx.errors import SimulationError, Site


class Race(SimulationError):
    rule = "race"


class NarrowWait(Race):
    help = "wait with mbarrier.try_wait.acquire.cluster, or store with st.async"


class NarrowScope(SimulationError):
    rule = "narrow-scope"


class MissingProxyFence(SimulationError):
    rule = "missing-proxy-fence"


class MissingTcgen05Fence(SimulationError):
    rule = "missing-tcgen05-fence"


class WgmmaRegisters(SimulationError):
    rule = "wgmma-registers"


class EarlyExit(SimulationError):
    rule = "early-exit"


class UnfinishedCopy(SimulationError):
    rule = "unfinished-copy"


class MissingCancelFence(SimulationError):
    rule = "missing-cancel-fence"


class SkippedPhase(SimulationError):
    rule = "skipped-phase"


class UninitializedMemory(SimulationError):
    rule = "uninitialized-memory"


class OutsideBuffer(SimulationError):
    rule = "outside-buffer"


class Region(NamedTuple):
    """A buffer: bytes from the start of dynamic shared memory, or columns of tensor memory."""

    start: int
    end: int
    name: str
    # "A" or "B", if the statement is an MMA that names it as that operand.
    factor: str | None = None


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
    _seen: set[tuple[object, ...]] = dataclasses.field(default_factory=set, init=False, repr=False)

    def report(
        self,
        finding: SimulationError,
        site: Site,
        threads: str | None = None,
        because: str | None = None,
    ) -> None:
        """Keeps one finding of a kind for each set of source lines."""
        sites = (site, *(other for _, other in finding.notes))
        key = finding.rule, frozenset((s.file, s.line) if s.file else s.ptx_line for s in sites)
        if key not in self._seen:
            self._seen.add(key)
            finding.site, finding.threads, finding.because = site, threads, because
            self.findings.append(finding)
