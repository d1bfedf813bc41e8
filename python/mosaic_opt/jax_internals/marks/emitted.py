"""Finds the ops that one of JAX's lowering rules has emitted."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import walk


@contextlib.contextmanager
def collecting(*names: str) -> Iterator[list[ir.Operation]]:
    """On leaving, the list holds the ops of these names that came to the insertion point."""
    point = ir.InsertionPoint.current
    found: list[ir.Operation] = []
    start = _ops_before(point)
    yield found
    for top in itertools.islice(point.block.operations, start, _ops_before(point)):
        found += [op for op in walk(top.operation) if op.name in names]


def _ops_before(point: ir.InsertionPoint) -> int:
    ops, following = point.block.operations, point.ref_operation
    if following is None:
        return len(ops)
    return bisect.bisect(ops, False, key=lambda op: not op.operation.is_before_in_block(following))
