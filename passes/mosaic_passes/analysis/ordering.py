"""Whether one op can follow another with no synchronizing op between them."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import LOOPS, ancestors, precedes, runs_with


def follows_directly(
    first: ir.Operation, second: ir.Operation, syncs: Sequence[ir.Operation]
) -> bool:
    """Only those of `syncs` count that run whenever `first` or `second` does."""
    after = [op for op in syncs if runs_with(op, first) and precedes(first, op)]
    before = [op for op in syncs if runs_with(op, second) and precedes(op, second)]
    if precedes(first, second):
        return not any(precedes(first, op) and precedes(op, second) for op in (*after, *before))
    around = set(ancestors(second))
    loop = next((op for op in ancestors(first) if op.name in LOOPS and op in around), None)
    return loop is not None and not any(loop in ancestors(op) for op in (*after, *before))
