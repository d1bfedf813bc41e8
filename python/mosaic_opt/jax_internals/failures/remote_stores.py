"""Reads the value of an `async_store_smem`, and JAX's exceptions about its layout."""

from typing import Any

from jax._src import dtypes
from jax._src.pallas.mosaic_gpu import primitives

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures.failure import Failure, Reading
from mosaic_opt.jax_internals.releases.clues import words
from mosaic_opt.jax_internals.releases.launches import is_slow_transfer
from mosaic_passes import Note
from mosaic_passes.core.diagnostics import describe_exception
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.rules.descriptions import RemoteStore

_CANNOT_TRANSFER = words(
    "Replicated dim", "register bitwidth", "tiled and swizzled", r"FragLayout\(", "Only 2D tiling"
)


def read(failure: Failure) -> list[Reading]:
    op, equation = failure.locals_of(user_lines.LOWERS_OP).get("op"), failure.equation
    error, rule = failure.error, "async-store-size"
    if op is not None and op.operation.name == ASYNC_STORE_SMEM and not is_slow_transfer(error):
        message = "async_store_smem cannot use the layout and the tiles that JAX has inferred"
        return [Reading(None, rule, message, notes=(Note(describe_exception(error)),))]
    if equation is None or not (store := _store(equation)):
        return []
    message = f"async_store_smem cannot transfer the value: {error}"
    return [Reading(store, rule if failure.says(*_CANNOT_TRANSFER) else None, message)]


def read_jaxpr(jaxpr: Any) -> list[tuple[Any, RemoteStore]]:
    return [(e, store) for e in user_lines.equations_of(jaxpr) if (store := _store(e))]


def _store(equation: Any) -> RemoteStore | None:
    if equation.primitive is not primitives.async_store_smem_p:
        return None
    value = equation.invars[0].aval
    size = value.size * dtypes.itemsize_bits(value.dtype) // 8
    return RemoteStore(value.shape, str(value.dtype), size) if value.shape else None
