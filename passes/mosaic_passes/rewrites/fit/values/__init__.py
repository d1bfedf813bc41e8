"""Padded values in registers."""
