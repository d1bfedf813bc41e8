"""Sends a value that JAX's `async_store_smem` cannot."""
