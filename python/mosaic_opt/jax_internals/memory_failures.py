"""Explains JAX's exceptions about buffers, copies and barriers."""

from mosaic_opt.jax_internals.failure import Failure
from mosaic_passes import Diagnostic


def explain(failure: Failure) -> list[Diagnostic]:
    return []
