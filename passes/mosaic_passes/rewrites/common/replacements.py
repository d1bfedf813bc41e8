"""Replaces like ops all at once, since a new analysis of the kernel for each would be quadratic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.rewrite import Outcome


class Replacement(NamedTuple):
    op: ir.Operation
    # Emits what takes its place, and gives the new result if it has one.
    emit: Callable[[], ir.Value | None]
    remark: str


def replace_all(replacements: Sequence[Replacement]) -> Outcome:
    """Each statement gets one remark. The first is that of the op that woke the rewrite."""
    (_, first), *others = dict.fromkeys((position(r.op), Outcome(r.remark)) for r in replacements)
    for op, emit, _ in replacements:
        with ir.InsertionPoint(op), op.location:
            if (result := emit()) is not None:
                op.result.replace_all_uses_with(result)
        op.erase()
    return Outcome(first.description, others=tuple(others))
