"""Whole kernels composed from independent choices, each with its NumPy reference.

Nothing here knows what the rewrites support. See docs/generated-kernels.md.
"""
