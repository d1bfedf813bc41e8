"""Explains JAX's refusal to lower a load or store between registers and memory."""

import dataclasses
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.failures.layout_search import layout_name
from mosaic_opt.jax_internals.releases import launches
from mosaic_opt.jax_internals.releases.clues import Function
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_passes import Diagnostic
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM, VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.ops import strides_of
from mosaic_passes.rules.ir_reader import atomic_of
from mosaic_passes.rules.layout import register_transfer
from mosaic_passes.rules.layout.wording import describe_type

_ARRAY = f"{MOSAIC}.fragmented_array:FragmentedArray"
_TRANSFERS = Function(f"{_ARRAY}.transfer_tiled")
_DIRECT_CALLS = {name: Function(f"{_ARRAY}.{name}") for name in ("load_tiled", "store_tiled")}
# What the user has called, by the name of the op or the primitive.
_CALLS = {
    VECTOR_LOAD: "load",
    VECTOR_STORE: "store",
    ASYNC_STORE_SMEM: "async_store_smem",
    "get": "load",
    "load": "load",
    "swap": "store",
    "store": "store",
    "async_store_smem": "async_store_smem",
}


def call_of(op: ir.Operation) -> str | None:
    if op.name == VECTOR_STORE and (atomic := atomic_of(op)):
        return f"atomic_{atomic}"
    return _CALLS.get(op.name)


def _call_of_equation(equation: Any) -> str | None:
    if equation.primitive.name == "mgpu_atomic_store":
        return f"atomic_{equation.params['atomic_type'].value}"
    return _CALLS.get(equation.primitive.name)


def explain(failure: Failure, op: ir.Operation | None) -> list[Diagnostic]:
    """`op` is the one that JAX was lowering; Lane semantics has none."""
    error = failure.error
    if not (launches.is_slow_transfer(error) or launches.is_impossible_transfer(error)):
        return []
    if not (names := failure.locals_of(_TRANSFERS)):
        return []
    if op is not None:
        call = call_of(op)
    elif failure.equation is not None:
        call = _call_of_equation(failure.equation)
    else:
        call = next((name for name, f in _DIRECT_CALLS.items() if failure.locals_of(f)), None)
    if call is None:
        return []
    tiled = names["ref"].type
    with tiled.context, ir.Location.unknown():
        ref = ir.MemRefType.get(names["shape"], tiled.element_type, memory_space=tiled.memory_space)
    text = str(error)
    finding = register_transfer.explain(
        call,
        describe_type(ref),
        layout_name(names["layout"]),
        text if text[:2].isupper() else text[0].lower() + text[1:],
        only_slow=launches.is_slow_transfer(error),
    )
    if not finding.help and (axes := _crossed_axes(tiled, len(names["shape"]), names["layout"])):
        finding = dataclasses.replace(finding, help=register_transfer.against_the_grain(*axes))
    return [register_transfer.RULE.diagnose(finding, failure.where)]


def _crossed_axes(tiled: ir.MemRefType, rank: int, layout: Any) -> tuple[int, int] | None:
    """The axis of the layout's vectors and the ref's contiguous one, if they differ."""
    tile_rank, strides = len(layout.base_tile_shape), strides_of(tiled)
    along = (n for n in range(tile_rank) if layout.tiling.tile_dimension(n)[layout.vector_dim])
    vector_axis = rank - tile_rank + next(along)
    # The ref is tiled, so its last axes are those inside a tile.
    contiguous = [n for n in range(rank) if strides[n - rank] == 1]
    return (vector_axis, contiguous[-1]) if contiguous and vector_axis not in contiguous else None
