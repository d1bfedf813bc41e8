"""The rules for arithmetic that JAX compiles to wrong values."""
