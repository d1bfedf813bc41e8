"""Bulk and asynchronous copies, and atomics."""
