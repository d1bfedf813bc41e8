"""Runs PTX on the CPU, as the PTX ISA defines it. Needs NumPy and ml_dtypes alone."""

from mosaic_sim.checks.findings import Checks, Region
from mosaic_sim.machine.launch import Launch
from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.machine.tensor_map import TensorMap
from mosaic_sim.ptx.errors import (
    Deadlock,
    InvalidAccess,
    SimulationError,
    Site,
    StepLimit,
    TooManyArrivals,
    Trap,
    UndefinedBehavior,
    Unsupported,
)
from mosaic_sim.runs.program import DEFAULT_STEP_LIMIT, Program

__all__ = [
    "DEFAULT_STEP_LIMIT",
    "Checks",
    "Deadlock",
    "GlobalMemory",
    "InvalidAccess",
    "Launch",
    "Program",
    "Region",
    "SimulationError",
    "Site",
    "StepLimit",
    "TensorMap",
    "TooManyArrivals",
    "Trap",
    "UndefinedBehavior",
    "Unsupported",
]
