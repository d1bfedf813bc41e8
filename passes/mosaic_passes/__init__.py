"""MLIR passes for the `mosaic_gpu` dialect. They need jaxlib, and never import JAX."""

import os

# JAX sets this as it is imported, which is too late once jaxlib has been loaded from here.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

from mosaic_passes.core.diagnostics import Diagnostic, DiagnosticError, Note
from mosaic_passes.driver.formats import format_diagnostics
from mosaic_passes.driver.pipeline import PipelineError, run_pipeline
from mosaic_passes.driver.registry import PASSES
from mosaic_passes.hardware.targets import TARGETS, Target
from mosaic_passes.reading.loader import load, new_context

__all__ = [
    "PASSES",
    "TARGETS",
    "Diagnostic",
    "DiagnosticError",
    "Note",
    "PipelineError",
    "Target",
    "format_diagnostics",
    "load",
    "new_context",
    "run_pipeline",
]
