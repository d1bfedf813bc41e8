"""Holds each access to the buffers that its statement names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mosaic_sim.checks.findings import Checks, Finding, Region, Regions
from mosaic_sim.machine.state import Device
from mosaic_sim.ptx.types import Array


class Buffers(NamedTuple):
    """Those of one kind of memory."""

    regions: Regions
    checks: Checks
    device: Device

    def describe(self, position: int, memory: str) -> str:
        holders = (r for r in self._named() if r.start <= position < r.end)
        return next(
            (f"{position - r.start} of {r.name}" for r in holders), f"{position} of {memory}"
        )

    def check(
        self,
        low: int,
        high: int,
        positions: Callable[[], Array],
        access: str,
        is_load: bool = False,
    ) -> None:
        """`access` describes it, with braces for a position."""
        if not (allowed := [r for r in self._named() if is_load or not r.is_borrowed]):
            return
        for region in allowed:
            if region.start <= low and high <= region.end:
                return
        strays = positions()
        for region in allowed:
            strays = strays[(strays < region.start) | (strays >= region.end)]
        if len(strays):
            stray = int(strays[0])
            own = min(allowed, key=lambda r: (r.is_borrowed, max(r.start - stray, stray - r.end)))
            extent = f"from {own.start} to {own.end - 1}"
            message = f"{access.format(stray)} is outside {own.name}, which is {extent}"
            finding = Finding("outside-buffer", message)
            self.checks.report(finding, self.device.instruction.site, self.device.describe_actor())

    def _named(self) -> Sequence[Region]:
        site, factor = self.device.instruction.site, self.device.factor
        named = self.regions.get((site.file, site.line, site.column), ())
        return [region for region in named if region.factor in (None, factor)] if factor else named
