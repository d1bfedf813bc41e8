"""Diagnostics, JAX's releases and the capture record, on which all else builds."""
