"""The passes by name, and what runs them and reports their results."""
