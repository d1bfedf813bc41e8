"""Typed views of a kernel's ops, buffers and layouts."""
