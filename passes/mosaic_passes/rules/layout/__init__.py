"""The rules for register layouts, which only JAX's own search can decide."""
