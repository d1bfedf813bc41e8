"""Explains an exception from JAX, for kernels that the passes never get to see.

Pallas rejects some kernels while it traces them, and Lane semantics has no dialect IR. The
facts are read from the exception's frames and from the jaxpr, and go through the same rules.
"""

import dataclasses
import os
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jax._src import core as jax_core
from jax._src import dtypes, source_info_util
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.state import types as state_types
from jax.experimental import mosaic
from jax.experimental.mosaic.gpu import tcgen05
from jaxlib.mlir import ir

import mosaic_passes
from mosaic_opt.errors import LOWERING_FAILED
from mosaic_opt.jax_internals import layout_failures, memory_failures
from mosaic_opt.jax_internals.failure import Failure
from mosaic_passes import Diagnostic, Note
from mosaic_passes.analysis.mma import MmaShapes
from mosaic_passes.analysis.ops import format_shape
from mosaic_passes.diagnostics import Position, position_of
from mosaic_passes.rules import (
    async_store_size,
    mma_operand_swizzle,
    mma_shape_mismatch,
    sparse_mma_m,
)
from mosaic_passes.rules.rule import Finding, Rule

_NOT_THE_USERS = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(os.path.dirname(__file__)),
        *mosaic_passes.__path__,
        *mosaic.__path__,
        os.path.dirname(os.path.dirname(ir.__file__)),
    )
)
# JAX's functions that compare an MMA's shapes. They all name their operands acc, a and b.
_SHAPE_CHECKS = {
    "tcgen05_mma": "tcgen05_mma",
    "wgmma": "wgmma",
    "_mma_abstract_eval": "mma",
    "mma": "mma",
}
_MMA_PRIMITIVES = (primitives.tcgen05_mma_p, primitives.wgmma_p, primitives.wgmma_ref_p)
_RULES_BY_MESSAGE = (
    (sparse_mma_m.RULE, r"Sparse MMA not supported for M="),
    (mma_shape_mismatch.RULE, r"^[MNK] mismatch|Accumulator shape mismatch|same contraction dim"),
    (mma_operand_swizzle.RULE, r"No swizzle is not supported|^Swizzle 16 is not supported"),
    (async_store_size.RULE, r"^Transfer (of \d+ bytes )?is not (a multiple of|divisible by) 128"),
)
_SWIZZLE_FAULT = re.compile(
    r"(?i)swizzl|[lr]hs has unsupported transforms|unsupported transforms for [lr]hs|B tiling too"
)
_TRANSFER_FAULT = re.compile(r"Replicated dim|register bitwidth|tiled and swizzled|FragLayout\(")

_LANE = "the rewrites need dialect IR, which only LoweringSemantics.Warpgroup makes"
_SHORT_METADATA = (
    "Pallas refuses a metadata buffer of 64 rows before the rewrites can run; allocate 128 rows, "
    "and pass the whole buffer or its first 64 rows"
)


def explain(
    error: BaseException,
    jaxpr: Any = None,
    lane_semantics: bool = False,
    *,
    fallback: Position | None = None,
    traced: bool = True,
) -> list[Diagnostic]:
    """The diagnostics for `error`, which JAX raised while tracing, or while lowering `jaxpr`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    equation = next(_locals_of_type(frames, "eqn", jax_core.JaxprEqn), None)
    where = _locate(error, traced) or fallback or _kernel_position(jaxpr)
    failure = Failure(error, frames, where, equation if jaxpr is not None else None, jaxpr)

    sparse = []
    if jaxpr is not None and (lane_semantics or _is_short_metadata(frames)):
        sparse = _sparse_errors(jaxpr, _LANE if lane_semantics else _SHORT_METADATA)
    is_sparse_mma = equation is not None and equation.primitive is primitives.tcgen05_mma_p
    if sparse and (_is_short_metadata(frames) or (is_sparse_mma and _sparse_finding(equation))):
        return sparse
    if explained := _by_shapes(failure) or _by_equation(failure) or _by_message(failure):
        rule, finding = explained
        return [*sparse, _out_of_reach(rule, finding, where, _LANE if lane_semantics else None)]
    if diagnostics := memory_failures.explain(failure) or layout_failures.explain(failure):
        return [*sparse, *diagnostics]
    return [*sparse, Diagnostic(LOWERING_FAILED, "error", _describe(error), *where)]


def _describe(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, ir.MLIRError) and error.error_diagnostics:
        text = error.error_diagnostics[0].message
    if not text:
        [frame] = traceback.extract_tb(error.__traceback__, limit=-1)
        text = f"in {frame.name}: {frame.line}"
    return f"{type(error).__name__}: {text}"


def _out_of_reach(rule: Rule, finding: Finding, where: Position, why: str | None) -> Diagnostic:
    diagnostic = rule.diagnose(finding, where)
    if why and rule.fix:
        return dataclasses.replace(diagnostic, notes=(*diagnostic.notes, Note(why)))
    return diagnostic


def _locals_of_type(frames: list[FrameType], name: str, type_: type) -> Iterator[Any]:
    values = (frame.f_locals.get(name) for frame in frames)
    return (value for value in values if isinstance(value, type_))


def _is_users(filename: str) -> bool:
    return source_info_util.is_user_filename(filename) and not filename.startswith(_NOT_THE_USERS)


def _equation_position(equation: Any) -> Position | None:
    frames = source_info_util.user_frames(equation.source_info.traceback)
    frame = next((frame for frame in frames if _is_users(frame.file_name)), None)
    return frame and Position(frame.file_name, frame.start_line, frame.start_column + 1)


def _kernel_position(jaxpr: Any) -> Position:
    equations = _equations(jaxpr) if jaxpr is not None else ()
    return next(filter(None, map(_equation_position, equations)), Position())


def _locate(error: BaseException, traced: bool) -> Position | None:
    """The user's line: in the traceback, or on the equation or op that JAX was working on."""
    summaries = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame, summary in zip(reversed(frames), reversed(summaries), strict=False):
        if _is_users(summary.filename):
            column = None if summary.colno is None else summary.colno + 1
            if traced:
                return Position(summary.filename, summary.lineno, column)
        elif isinstance(equation := frame.f_locals.get("eqn"), jax_core.JaxprEqn):
            if where := _equation_position(equation):
                return where
        elif frame.f_code.co_name in ("lower_op", "gather_constraints"):
            where = position_of(frame.f_locals["op"].location)
            if where.file:
                return where
    return None


def _by_shapes(failure: Failure) -> tuple[Rule, Finding] | None:
    frame = failure.frames[0]
    instruction, names = _SHAPE_CHECKS.get(frame.f_code.co_name), frame.f_locals
    shapes = [getattr(names.get(name), "shape", None) for name in ("acc", "a", "b")]
    if not instruction or _is_users(frame.f_code.co_filename):
        return None
    if any(shape is None or len(shape) != 2 for shape in shapes):
        return None
    accumulator, lhs, rhs = (tuple(shape or ()) for shape in shapes)
    finding = mma_shape_mismatch.check_shapes(
        MmaShapes(
            instruction,
            accumulator,
            lhs,
            rhs,
            sparse=names.get("a_sparse_metadata") is not None,
            collective=names.get("collective_axis") is not None,
        )
    )
    return (mma_shape_mismatch.RULE, finding) if finding else None


def _by_equation(failure: Failure) -> tuple[Rule, Finding] | None:
    equation, text = failure.equation, str(failure.error)
    if equation is None:
        return None
    if equation.primitive in _MMA_PRIMITIVES and _SWIZZLE_FAULT.search(text):
        instruction = equation.primitive.name.removesuffix("_ref")
        return mma_operand_swizzle.RULE, Finding(f"{instruction} needs swizzled operands: {text}")
    if equation.primitive is primitives.async_store_smem_p:
        value = equation.invars[0].aval
        size = value.size * dtypes.itemsize_bits(value.dtype) // 8
        finding = async_store_size.check_size(f"{format_shape(value.shape)} {value.dtype}", size)
        if not finding and _TRANSFER_FAULT.search(text):
            finding = Finding(f"async_store_smem cannot transfer the value: {text}")
        if finding and value.shape:
            return async_store_size.RULE, finding
    return None


def _by_message(failure: Failure) -> tuple[Rule, Finding] | None:
    text = str(failure.error)
    if _is_users(failure.frames[0].f_code.co_filename):
        return None
    matches = (rule for rule, pattern in _RULES_BY_MESSAGE if re.search(pattern, text))
    return next(((rule, Finding(text)) for rule in matches), None)


def _is_short_metadata(frames: list[FrameType]) -> bool:
    names = frames[0].f_locals
    return (
        frames[0].f_code is tcgen05.TMEMLayout.check_type.__code__
        and names["self"] == tcgen05.sparse_meta_layout()
        and names["shape"][0] < tcgen05.TMEM_ROWS
    )


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _sparse_finding(equation: Any) -> Finding | None:
    params = equation.params
    if not params["sparse"]:
        return None
    # The accumulator's transforms follow acc, a, b, accumulate and the optional refs.
    first = 4 + params["arrive"] + 2 * params["scaled"] + params["sparse"]
    tree = params["acc_transforms_tree"]
    transforms = tree.unflatten(v.aval for v in equation.invars[first : first + tree.num_leaves])
    shape = state_types.transform_type(transforms, equation.invars[0].aval).shape
    return sparse_mma_m.check_accumulator(shape, collective=params["collective_axis"] is not None)


def _sparse_errors(jaxpr: Any, why: str) -> list[Diagnostic]:
    return [
        _out_of_reach(sparse_mma_m.RULE, finding, _equation_position(equation) or Position(), why)
        for equation in _equations(jaxpr)
        if equation.primitive is primitives.tcgen05_mma_p and (finding := _sparse_finding(equation))
    ]
