"""Runs kernels in the simulator, under JAX's CPU backend."""
