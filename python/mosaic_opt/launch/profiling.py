"""From the simulator's counts for each instruction to those for each Python line."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from fractions import Fraction

import mosaic_sim
from mosaic_opt.launch.run_faults import position_at
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_opt.results.profile import LineCounts, Profile, one_call
from mosaic_sim.engine.counting import Work


class Profiler:
    """Of one kernel. `padding` has the shares by line of its PTX."""

    def __init__(
        self, profile: Profile, kernel: LoweredKernel, padding: Mapping[int, Fraction]
    ) -> None:
        self._profile, self._kernel, self._padding = profile, kernel, padding
        # A program counts one run at a time.
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def counting(self, program: mosaic_sim.Program) -> Iterator[None]:
        """A run that ends in a fault adds nothing."""
        with self._lock:
            counts = program.count_instructions()
            yield
        by_line: dict[tuple[str | None, int | None], list[Work]] = {}
        for work in counts.by_pc.values():
            by_line.setdefault((work.site.file, work.site.line), []).append(work)
        lines = map(self._line_counts, by_line.values())
        self._profile.add(one_call(self._kernel.name, self._kernel.position, lines))

    def _line_counts(self, works: list[Work]) -> LineCounts:
        file, line, _ = position_at(works[0].site)
        padding = sum(w.mma_flops * self._padding.get(w.site.ptx_line, 0) for w in works)
        return LineCounts(
            file if line else None,
            line,
            instructions=sum(work.issued for work in works),
            bank_conflicts=sum(work.bank_conflicts for work in works),
            gmem_bytes_read=sum(work.gmem_bytes_read for work in works),
            gmem_bytes_written=sum(work.gmem_bytes_written for work in works),
            mma_flops=sum(work.mma_flops for work in works),
            padding_flops=round(padding),
        )
