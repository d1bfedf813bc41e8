"""Runs the passes inside JAX's lowering."""
