"""Verify and legalize Mosaic GPU kernels, and compile and simulate them without a GPU."""

import importlib.metadata

from mosaic_opt.jax_internals.releases.support import naming_what_is_missing
from mosaic_opt.results.errors import (
    KernelError,
    ToolchainError,
    UnsupportedJaxError,
    UntestedJaxWarning,
)
from mosaic_passes import Diagnostic, Note, format_diagnostics

with naming_what_is_missing():
    from mosaic_opt.api.enable import Enabled, disable, enable
    from mosaic_opt.api.offline import capture, check, compile
    from mosaic_opt.api.simulate import simulate
    from mosaic_opt.api.simulated_gpu import SimulatedGpu
    from mosaic_opt.api.sweep import sweep
    from mosaic_opt.results.kernels import CompiledKernel
    from mosaic_opt.results.profile import KernelProfile, LineCounts, Profile
    from mosaic_opt.results.report import Report
    from mosaic_opt.results.resources import Advisory, Limits, MemoryBuffer, Resources
    from mosaic_opt.results.sweep_rows import SweepRow, SweepRows

__version__ = importlib.metadata.version("mosaic-opt")

__all__ = [
    "Advisory",
    "CompiledKernel",
    "Diagnostic",
    "Enabled",
    "KernelError",
    "KernelProfile",
    "Limits",
    "LineCounts",
    "MemoryBuffer",
    "Note",
    "Profile",
    "Report",
    "Resources",
    "SimulatedGpu",
    "SweepRow",
    "SweepRows",
    "ToolchainError",
    "UnsupportedJaxError",
    "UntestedJaxWarning",
    "capture",
    "check",
    "compile",
    "disable",
    "enable",
    "format_diagnostics",
    "simulate",
    "sweep",
]
