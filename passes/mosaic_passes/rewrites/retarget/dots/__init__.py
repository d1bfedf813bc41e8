"""Lowers `dot_general` and `transpose` of values, for which Mosaic GPU has no rule."""
