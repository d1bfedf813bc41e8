"""Padded buffers in SMEM and TMEM."""
