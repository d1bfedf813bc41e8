"""Lets `dot_general` and `transpose` through Pallas, which has no rule for them.

They become `vector.contract` and `vector.transpose`, for `mosaic-retarget` to replace. In a thread
that neither legalizes nor captures, they fail as they do in plain JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_opt.jax_internals.failures import primitives
from mosaic_opt.jax_internals.hook import dot_types
from mosaic_opt.jax_internals.marks import signedness
from mosaic_opt.jax_internals.releases.names import pallas_rules
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_passes.core.capture_record import BF16_PRODUCTS, ROUNDS_PRODUCT, UNSIGNED_OPERANDS
from mosaic_passes.ir import dots
from mosaic_passes.ir.ops import owner
from mosaic_passes.rewrites.common import emit

PATCHES = PatchSet("jnp.dot and the transpose of a value cannot be captured or legalized")


@PATCHES.supply_primitive("jax.lax:transpose_p")
def _transpose(refuse: Callable[..., Any], ctx: Any, x: Any, *, permutation: Any) -> Any:
    if not primitives.are_supplied():
        return refuse(ctx)
    return dots.transpose(x, list(map(int, permutation)))


@PATCHES.supply_primitive("jax.lax:dot_general_p")
def _dot(refuse: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    if not primitives.are_supplied():
        return refuse(ctx)
    [result], (left, right) = ctx.avals_out, ctx.avals_in
    types = dot_types.choose(left.dtype, right.dtype, result.dtype, params["precision"])
    lhs, rhs = (
        _converted(ctx, value, aval.shape, aval.dtype, new)
        for value, aval, new in zip(operands, ctx.avals_in, types.operands, strict=True)
    )
    summed, batch = (
        [list(map(int, dims)) for dims in pair] for pair in params["dimension_numbers"]
    )
    if not summed[0]:  # The op needs a dimension to sum over.
        lhs, rhs = map(_with_unit_dim, (lhs, rhs))
        summed = [[lhs.type.rank - 1], [rhs.type.rank - 1]]
    element = ir.Type.parse(f"{types.accumulator.kind}{8 * types.accumulator.itemsize}")
    zero = emit.splat(element, 0)
    start = emit.broadcast(zero, result.shape) if result.shape else zero
    op = dots.contract(start, lhs, rhs, batch, summed)
    unsigned = [jax.dtypes.issubdtype(each, np.unsignedinteger) for each in types.operands]
    if any(unsigned):
        op.attributes[UNSIGNED_OPERANDS] = ir.ArrayAttr.get(list(map(ir.BoolAttr.get, unsigned)))
    if any(unsigned) or types.has_wide_integers:
        signedness.expect_mend()
    if types.bf16_products:
        op.attributes[BF16_PRODUCTS] = ir.IntegerAttr.get(emit.integer(32), types.bf16_products)
    rounded = _converted(ctx, op.result, result.shape, types.accumulator, result.dtype)
    if owner(rounded).name == "arith.truncf" and result.dtype.itemsize == 2:
        owner(rounded).attributes[ROUNDS_PRODUCT] = ir.UnitAttr.get()
    return rounded


def _converted(ctx: Any, value: Any, shape: tuple[int, ...], old: Any, new: Any) -> ir.Value:
    """By Pallas's own rule for a cast."""
    before, after = ([jax.core.ShapedArray(shape, dtype)] for dtype in (old, new))
    convert = pallas_rules("WGxWG")[jax.lax.convert_element_type_p]
    inner = ctx.replace(avals_in=before, avals_out=after)
    return convert(inner, value, new_dtype=new, weak_type=False, sharding=None)


def _with_unit_dim(value: ir.Value) -> ir.Value:
    if not isinstance(value.type, ir.VectorType):
        return emit.broadcast(value, [1])
    type_ = ir.VectorType.get([*value.type.shape, 1], value.type.element_type)
    return vector.shape_cast(type_, value)
