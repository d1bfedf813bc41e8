"""Explains JAX's exceptions about the size and the layout of an `async_store_smem`."""

from typing import Any

from jax._src import dtypes
from jax._src.pallas.mosaic_gpu import primitives

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.releases.clues import words
from mosaic_opt.jax_internals.releases.launches import is_slow_transfer
from mosaic_passes import Diagnostic, Note
from mosaic_passes.core.diagnostics import describe_exception
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.async_store.transfer_size import RULE, check_size
from mosaic_passes.rules.rule import Finding

_CANNOT_TRANSFER = words(
    "Replicated dim", "register bitwidth", "tiled and swizzled", r"FragLayout\(", "Only 2D tiling"
)


def explain(failure: Failure) -> list[Diagnostic]:
    op, equation = failure.locals_of(user_lines.LOWERS_OP).get("op"), failure.equation
    if (
        op is not None
        and op.operation.name == ASYNC_STORE_SMEM
        and not is_slow_transfer(failure.error)
    ):
        message = "async_store_smem cannot use the layout and the tiles that JAX has inferred"
        return [
            RULE.diagnose(
                Finding(message, notes=(Note(describe_exception(failure.error)),)), failure.where
            )
        ]
    if equation is None or equation.primitive is not primitives.async_store_smem_p:
        return []
    finding = _size_fault(equation)
    if not finding and equation.invars[0].aval.shape and failure.says(*_CANNOT_TRANSFER):
        finding = Finding(f"async_store_smem cannot transfer the value: {failure.error}")
    return [RULE.diagnose(finding, failure.where)] if finding else []


def errors_in_jaxpr(failure: Failure) -> list[Diagnostic]:
    """Lane semantics may refuse a value that is too small before it gets to its transfer."""
    found = (
        RULE.diagnose(finding, user_lines.equation_position(e) or failure.where)
        for e in user_lines.equations_of(failure.jaxpr)
        if e.primitive is primitives.async_store_smem_p and (finding := _size_fault(e))
    )
    return list(dict.fromkeys(found))


def _size_fault(equation: Any) -> Finding | None:
    value = equation.invars[0].aval
    size = value.size * dtypes.itemsize_bits(value.dtype) // 8
    description = f"{format_shape(value.shape)} {value.dtype}"
    return check_size(description, size) if value.shape else None
