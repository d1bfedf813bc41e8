"""Chooses the padded shapes, the pieces and the swizzles."""
