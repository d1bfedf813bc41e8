"""Kernels and helpers that the test suites share."""
