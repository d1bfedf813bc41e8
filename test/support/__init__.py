"""Kernels and helpers that the test suites share."""

from support import older_pallas

older_pallas.add_newer_spellings()
