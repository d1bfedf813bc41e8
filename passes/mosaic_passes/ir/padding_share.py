"""The share of an MMA's work that is padding.

It is kept in the op's location, which passes to whatever a rewrite or JAX makes of the op.
"""

import re
from fractions import Fraction
from typing import cast

from jaxlib.mlir import ir

_NOTE = re.compile(r'loc\(fused<"padding: ([\d/]+)">')


def padding_share(location: ir.Location) -> Fraction:
    note = isinstance(location, ir.FusedLoc) and _NOTE.match(str(location))
    return Fraction(note[1] if note else 0)


def note_padding(mma: ir.Operation, written: int, padded: int) -> None:
    """The MMA's work grows from `written` to `padded`, perhaps not for the first time."""
    if written != padded:
        location, earlier = mma.location, padding_share(mma.location)
        parts = cast(ir.FusedLoc, location).locations if earlier else [location]
        note = ir.StringAttr.get(f"padding: {1 - (1 - earlier) * Fraction(written, padded)}")
        mma.location = ir.Location.fused(cast(list[ir.Location], parts), note)
