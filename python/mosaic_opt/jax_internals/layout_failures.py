"""Explains JAX's exceptions about register layouts."""

from mosaic_opt.jax_internals.failure import Failure
from mosaic_passes import Diagnostic


def explain(failure: Failure) -> list[Diagnostic]:
    return []
