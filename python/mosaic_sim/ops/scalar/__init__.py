"""Arithmetic, logic and conversions within a thread, and exchanges within a warp."""
