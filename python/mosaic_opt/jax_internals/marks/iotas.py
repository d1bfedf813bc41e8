"""Lowers a marked iota with each element's true index, where JAX would give it another."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import DIALECT_RULES, MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_passes.core.capture_record import KEEP_INDEX
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.ops import array_attribute, walk
from mosaic_passes.rules.values.iota_layout import column_dim

MENDS = PatchSet("a kernel with a mended iota cannot be lowered", reads=[DIALECT_RULES])

# Set while such an iota is lowered.
_column_dim: contextvars.ContextVar[int | None] = contextvars.ContextVar("column", default=None)


def require_mends(module: ir.Operation) -> None:
    if not MENDS.is_in_place and any(KEEP_INDEX in op.attributes for op in walk(module)):
        raise support.unsupported("does not lower an iota in its former way")


@MENDS.wrap_op("BroadcastedIotaOp")
def _follow_mark(original: Callable[..., Any], context: Any, op: Any) -> Any:
    [layout] = array_attribute(op.operation, "out_layouts")
    with bound(_column_dim, column_dim(layout) if KEEP_INDEX in op.attributes else None):
        return original(context, op)


@MENDS.wrap(f"{MOSAIC}.fragmented_array:FragmentedArray.foreach")
def _with_true_indices(original: Callable[..., Any], array: Any, fn: Any, **options: Any) -> Any:
    if (dim := _column_dim.get()) is None:
        return original(array, fn, **options)
    indices = _indices(array, dim)
    return original(array, lambda element, _: fn(element, next(indices)), **options)


def _indices(array: Any, dim: int) -> Iterator[list[ir.Value]]:
    """Of a thread's elements, register by register."""
    for first in array.layout.thread_idxs(array.shape):
        for step in range(array.layout.vector_length):
            index = list(first)
            index[dim] = arith.addi(first[dim], constant(first[dim].type, step))
            yield index
