"""Rewrites that make an invalid op legal, or decline before they change anything."""
