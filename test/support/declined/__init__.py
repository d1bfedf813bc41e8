"""One kernel for each reason to decline a rewrite, in the order of docs/declines.md."""

from support.declined import buffers, copies, handwritten, sparse, transfers, values
from support.declined.base import MISTAKES

__all__ = ["MISTAKES", "buffers", "copies", "handwritten", "sparse", "transfers", "values"]
