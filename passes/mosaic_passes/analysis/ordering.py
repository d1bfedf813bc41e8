"""Whether one op can follow another with no synchronizing op between them."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import ancestors, precedes

_LOOPS = ("scf.for", "scf.while")


def follows_directly(
    first: ir.Operation, second: ir.Operation, syncs: Sequence[ir.Operation]
) -> bool:
    """Only those of `syncs` count that run whenever `first` or `second` does."""
    after = [op for op in syncs if _runs_with(op, first) and precedes(first, op)]
    before = [op for op in syncs if _runs_with(op, second) and precedes(op, second)]
    if precedes(first, second):
        return not any(precedes(first, op) and precedes(op, second) for op in (*after, *before))
    around = set(ancestors(second))
    loop = next((op for op in ancestors(first) if op.name in _LOOPS and op in around), None)
    return loop is not None and not any(loop in ancestors(op) for op in (*after, *before))


def _runs_with(op: ir.Operation, other: ir.Operation) -> bool:
    return any(outer.parent is not None and outer.block == op.block for outer in ancestors(other))
