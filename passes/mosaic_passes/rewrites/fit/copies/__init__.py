"""The copies that fill padded buffers."""
