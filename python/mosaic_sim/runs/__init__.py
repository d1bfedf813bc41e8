"""Runs a grid with all that a caller asks for, on one core or on many."""
