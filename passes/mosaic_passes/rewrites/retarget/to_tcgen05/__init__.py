"""Replaces `wgmma` by `tcgen05_mma`."""
