"""Holds each access to the buffers that its statement names."""

from collections.abc import Callable, Sequence

import numpy as np

from mosaic_sim.checks.findings import Checks, OutsideBuffer, Region, Regions
from mosaic_sim.machine.state import Device
from mosaic_sim.ptx.types import Array


def describe_position(regions: Regions, device: Device, position: int, memory: str) -> str:
    holders = (r for r in _named(regions, device) if r.start <= position < r.end)
    return next((f"{position - r.start} of {r.name}" for r in holders), f"{position} of {memory}")


def check_regions(
    checks: Checks,
    regions: Regions,
    device: Device,
    bounds: tuple[int, int],
    positions: Callable[[], Array],
    access: str,
) -> None:
    """`access` describes it, with braces for a position."""
    allowed, (low, high) = _named(regions, device), bounds
    if not allowed:
        return
    for region in allowed:
        if region.start <= low and high <= region.end:
            return
    strays = positions()
    for region in allowed:
        strays = strays[(strays < region.start) | (strays >= region.end)]
    if len(strays):
        stray = int(strays[0])
        own = min(allowed, key=lambda region: max(region.start - stray, stray - region.end))
        extent = f"from {own.start} to {own.end - 1}"
        finding = OutsideBuffer(f"{access.format(stray)} is outside {own.name}, which is {extent}")
        checks.report(
            finding, device.actor_site, device.actor.warpgroup.describe(device.actor.mask)
        )


def check_barrier(checks: Checks, device: Device, offset: int) -> None:
    bounds, access = (offset, offset + 1), "the mbarrier at byte {} of shared memory"
    check_regions(checks, checks.barriers, device, bounds, lambda: np.array([offset]), access)


def _named(regions: Regions, device: Device) -> Sequence[Region]:
    site, factor = device.actor_site, device.factor
    named = regions.get((site.file, site.line, site.column), ())
    return [region for region in named if region.factor in (None, factor)] if factor else named
