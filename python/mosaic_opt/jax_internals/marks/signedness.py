"""Carries the signs of integers past JAX's lowering. Pallas knows them, and MLIR's types do not.

Where JAX would lose a sign, Pallas's rule for the primitive leaves a mark on its op, for the
verifier. Once a rewrite has asked for it, the dialect's rule for the op follows that mark.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.marks import emitted
from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import DIALECT_RULES, PALLAS, PALLAS_RULES, MissingName
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.analysis import signs
from mosaic_passes.core import releases
from mosaic_passes.core.capture_record import SIGNED, UNSIGNED_OPERANDS
from mosaic_passes.ir import buffers
from mosaic_passes.ir.mma import MMA, TCGEN05_MMA, WGMMA
from mosaic_passes.ir.ops import INLINE_PTX
from mosaic_passes.rewrites import instruction_signs
from mosaic_passes.rules.mma import unsigned_operands

_PRIMITIVES = f"{PALLAS}.primitives"

_REMOTE_STORES = PatchSet(reads=[PALLAS_RULES, f"{PALLAS}.core:WGxWG_SEMANTICS"])
MARKS = PatchSet("MMAs, atomics and TMEM loads are not checked for signs that JAX loses")
MENDS = PatchSet("a sign that JAX loses cannot be mended", reads=[DIALECT_RULES])
PATCHES = (_REMOTE_STORES, MARKS, MENDS)
MENDED_OPS = (TCGEN05_MMA, WGMMA, MMA, buffers.VECTOR_STORE, buffers.ASYNC_STORE_SMEM)


def require_mends() -> None:
    """Without them, a mended op would be lowered as wrongly as ever."""
    if not MENDS.is_in_place:
        raise support.unsupported(f"lacks {MissingName(DIALECT_RULES)} in its former shape")


def is_unsigned(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.numpy.unsignedinteger))


def is_signed(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.numpy.signedinteger))


def _marking(name: str, mark: str, value: ir.Attribute, lower: Callable[[], Any]) -> Any:
    """Lowers a primitive, and marks its ops of that name."""
    with emitted.collecting(name) as ops:
        results = lower()
    for op in ops:
        if name != INLINE_PTX or instruction_signs.is_integer_mma(op):
            op.attributes[mark] = value
    return results


def expect_mend() -> None:
    if (session := current_session()) and session.legalize:
        require_mends()


@_REMOTE_STORES.wrap_primitive(f"{_PRIMITIVES}:async_store_smem_p")
def _mark_remote_store(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    lower = functools.partial(original, ctx, *args, **params)
    if not (current_session() and params["atomic"]):
        return lower()
    signed = is_signed(ctx.avals_in[0])
    if signed and params["atomic"] in ("min", "max"):
        expect_mend()
    return _marking(buffers.ASYNC_STORE_SMEM, SIGNED, ir.BoolAttr.get(signed), lower)


@MARKS.wrap_primitive(f"{_PRIMITIVES}:atomic_store_p")
def _mark_atomic(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    lower = functools.partial(original, ctx, *args, **params)
    compares = params["atomic_type"].value in ("min", "max")
    if not (current_session() and compares and is_signed(ctx.avals_in[-1])):
        return lower()
    expect_mend()
    return _marking(buffers.VECTOR_STORE, SIGNED, ir.BoolAttr.get(True), lower)


@MARKS.wrap_primitive(f"{_PRIMITIVES}:async_load_tmem_p")
def _mark_tmem_load(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    lower = functools.partial(original, ctx, *args, **params)
    if not (current_session() and params.get("reduce") and is_unsigned(ctx.avals_out[0])):
        return lower()
    return _marking(buffers.LOAD_TMEM, SIGNED, ir.BoolAttr.get(False), lower)


@MARKS.wrap_primitive(f"{_PRIMITIVES}:copy_smem_to_gmem_p")
def _mark_reducing_copy(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    lower, array = functools.partial(original, ctx, *args, **params), ctx.avals_in[1]
    compares = params.get("reduction_op") in ("min", "max")
    if not (current_session() and compares and (is_signed(array) or is_unsigned(array))):
        return lower()
    return _marking(buffers.ASYNC_STORE, SIGNED, ir.BoolAttr.get(is_signed(array)), lower)


def _operand(aval: Any, transforms: Any) -> Any:
    """A member of a union comes as the whole union, whose first transform picks the member."""
    if not (transforms and hasattr(aval, "refs")):
        return aval
    return transforms.children()[0].unflatten([]).transform_type(aval)


def _mark_mma(name: str, original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    if not (session := current_session()):
        return original(ctx, *args, **params)
    unsigned = [
        is_unsigned(_operand(aval, params.get(f"{operand}_transforms_tree")))
        for operand, aval in zip("ab", ctx.avals_in[1:], strict=False)
    ]
    if not any(unsigned):
        return original(ctx, *args, **params)
    accumulator, lhs, *rest = args
    is_checked = unsigned_operands.RULE.name not in session.rules.off
    if name != INLINE_PTX:
        expect_mend()
    elif is_checked and getattr(lhs, "is_signed", None) is False:
        # JAX refuses an unsigned LHS in registers, which is mended like one in SMEM.
        lhs = lhs.astype(lhs.mlir_dtype, is_signed=True)
    marks = ir.ArrayAttr.get([ir.BoolAttr.get(flag) for flag in unsigned])
    lower = functools.partial(original, ctx, accumulator, lhs, *rest, **params)
    return _marking(name, UNSIGNED_OPERANDS, marks, lower)


def _follow_mark(original: Callable[..., Any], context: Any, op: Any) -> Any:
    if not signs.is_mended(op.operation):
        return original(context, op)
    with emitted.collecting(INLINE_PTX) as instructions:
        results = original(context, op)
    corrected = [instruction_signs.correct(each, op.operation) for each in instructions]
    if not any(corrected):
        raise NotImplementedError(f"{op.operation.name} gave no instruction whose sign can be set")
    return results


# Under Lane semantics, `mma` gets its signs from its operands' registers, and is right.
for _primitive, _name, _semantics in (
    ("wgmma_p", WGMMA, "WGxWG"),
    ("wgmma_p", INLINE_PTX, "LANExWG"),
    *(("tcgen05_mma_p", TCGEN05_MMA, each) for each in ("WGxWG", "WGxWARP")),
    *(("tcgen05_mma_p", INLINE_PTX, each) for each in ("LANExWG", "LANExWARP")),
    *([("mma_p", MMA, "WGxWG")] if releases.NUMBERS >= (0, 11) else []),
):
    _mark = functools.partial(_mark_mma, _name)
    MARKS.wrap_primitive(f"{_PRIMITIVES}:{_primitive}", _semantics)(_mark)

for _op in ("WGMMAOp", "TcGen05MMAOp", "VectorStoreOp", "AsyncStoreSmemOp"):
    MENDS.wrap_op(_op)(_follow_mark)
if releases.NUMBERS >= (0, 11):
    MENDS.wrap_op("MMAOp")(_follow_mark)
