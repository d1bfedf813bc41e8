"""Finds races, stray accesses and uses of uninitialized memory while a kernel runs."""
