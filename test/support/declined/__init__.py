"""The kernels that a rewrite declines, for the reasons in docs/declines.md."""

from support.declined import handwritten, pallas, ports
from support.declined.base import MISTAKES

__all__ = ["MISTAKES", "handwritten", "pallas", "ports"]
