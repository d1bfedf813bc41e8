"""Verify and legalize Mosaic GPU kernels, and compile and simulate them without a GPU."""

import importlib.metadata

from mosaic_opt.enabling import Enabled, disable, enable
from mosaic_opt.errors import KernelError, ToolchainError
from mosaic_opt.offline import Report, capture, check, compile
from mosaic_opt.results import CompiledKernel, Resources
from mosaic_opt.simulated_gpu import SimulatedGpu
from mosaic_opt.simulating import simulate
from mosaic_passes import Diagnostic, Note, format_diagnostics

__version__ = importlib.metadata.version("mosaic-opt")

__all__ = [
    "CompiledKernel",
    "Diagnostic",
    "Enabled",
    "KernelError",
    "Note",
    "Report",
    "Resources",
    "SimulatedGpu",
    "ToolchainError",
    "capture",
    "check",
    "compile",
    "disable",
    "enable",
    "format_diagnostics",
    "simulate",
]
