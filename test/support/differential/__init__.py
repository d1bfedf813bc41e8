"""Holds the verdict of `mosaic_opt.check` against what the real toolchain does."""
