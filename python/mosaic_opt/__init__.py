"""Verify and legalize Mosaic GPU kernels, and compile and simulate them without a GPU."""

import importlib.metadata

from mosaic_opt.errors import KernelError, ToolchainError, UnsupportedJaxError, UntestedJaxWarning
from mosaic_opt.jax_internals.releases.support import naming_what_is_missing
from mosaic_passes import Diagnostic, Note, format_diagnostics

with naming_what_is_missing():
    from mosaic_opt.enabling import Enabled, disable, enable
    from mosaic_opt.offline import Report, capture, check, compile
    from mosaic_opt.resources import Advisory, Limits, MemoryBuffer, Resources
    from mosaic_opt.results import CompiledKernel
    from mosaic_opt.simulated_gpu import SimulatedGpu
    from mosaic_opt.simulating import simulate

__version__ = importlib.metadata.version("mosaic-opt")

__all__ = [
    "Advisory",
    "CompiledKernel",
    "Diagnostic",
    "Enabled",
    "KernelError",
    "Limits",
    "MemoryBuffer",
    "Note",
    "Report",
    "Resources",
    "SimulatedGpu",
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
]
