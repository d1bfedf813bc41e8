"""Replaces `wgmma` by `ldmatrix` and `mma.sync`, which every target has."""
