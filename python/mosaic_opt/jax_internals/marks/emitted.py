"""Finds JAX's lowering rules, and the ops that one of them has emitted."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.releases.names import PALLAS, resolve
from mosaic_passes.ir.ops import walk


def pallas_rules(semantics: str) -> Callable[[], Any]:
    """For `PatchSet.wrap_entry`: the table for semantics such as "LANExWARP"."""
    tables = f"{PALLAS}.lowering:mosaic_lowering_rules"
    return lambda: resolve(tables)[resolve(f"{PALLAS}.core:{semantics}_SEMANTICS")]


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
