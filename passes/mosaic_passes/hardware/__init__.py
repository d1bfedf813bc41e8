"""The limits of each GPU, and those that JAX adds, as plain data."""
