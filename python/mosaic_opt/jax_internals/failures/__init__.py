"""Explains an exception from JAX, for faults that the passes never get to see.

Pallas rejects some kernels while it traces them, and Lane semantics has no dialect IR. The
facts are read from the exception's frames and from the jaxpr, and go through the same rules.
"""

import dataclasses
import re
import traceback
from typing import Any

from jax._src import core as jax_core
from jax._src import dtypes
from jax._src.pallas.mosaic_gpu import primitives

from mosaic_opt.errors import LOWERING_FAILED
from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures import buffers, copies, layouts, mma, products, raisers
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes import Diagnostic, Note, Target
from mosaic_passes.analysis.ops import format_shape
from mosaic_passes.diagnostics import Position, describe_exception
from mosaic_passes.rules import async_store_size
from mosaic_passes.rules.rule import Finding, Rule

# Importing `buffers` and `copies` registers their explanations.
__all__ = ["buffers", "copies", "explain"]

_TRANSFER_SIZE = re.compile(r"^Transfer (of \d+ bytes )?is not (a multiple of|divisible by) 128")
_TRANSFER_FAULT = re.compile(
    r"Replicated dim|register bitwidth|tiled and swizzled|FragLayout\(|Only 2D tiling"
)
# The modules of JAX that lay out and lower the operands of MMAs.
_MMA_MODULES = re.compile(r"mosaic\.gpu\.(tcgen05|wgmma|mma|mma_utils)$")


def explain(
    error: BaseException,
    jaxpr: Any = None,
    lane_semantics: bool = False,
    *,
    fallback: Position | None = None,
    traced: bool = True,
) -> list[Diagnostic]:
    """The diagnostics for `error`, which JAX raised while tracing, or while lowering `jaxpr`."""
    support.raise_if_name_is_missing(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    equations = (frame.f_locals.get("eqn") for frame in frames if jaxpr is not None)
    equation = next((e for e in equations if isinstance(e, jax_core.JaxprEqn)), None)
    where = (
        user_lines.error_position(error, traced) or fallback or user_lines.kernel_position(jaxpr)
    )
    failure = Failure(error, frames, where, equation, jaxpr)
    unexplained = Diagnostic(LOWERING_FAILED, "error", describe_exception(error), *where)
    try:
        return _by_rules(failure, lane_semantics, unexplained)
    except Exception as bug:  # JAX's own words must reach the user whatever happens.
        note = Note(f"mosaic-opt failed to explain this: {describe_exception(bug)}")
        return [dataclasses.replace(unexplained, notes=(note,))]


def _by_rules(failure: Failure, lane_semantics: bool, unexplained: Diagnostic) -> list[Diagnostic]:
    session = current_session()
    target = session.target if session else None
    mma_errors = _faulty_mmas(failure, target, lane_semantics)
    if _is_caused_by(mma_errors, failure):
        return mma_errors
    if explained := mma.explain(failure, target) or _transfer_fault(failure):
        rule, finding = explained
        return [*mma_errors, rule.diagnose(finding, failure.where)]
    others = raisers.explain(failure) or layouts.explain(failure)
    transfers = _faulty_transfers(failure) if lane_semantics else []
    return mma_errors + transfers + (others or [unexplained])


def _is_caused_by(mma_errors: list[Diagnostic], failure: Failure) -> bool:
    """Whether JAX failed on one of these MMAs, or on laying out their operands."""
    if failure.equation is not None and failure.equation.primitive in products.INSTRUCTIONS:
        return any(Position(e.file, e.line, e.column) == failure.where for e in mma_errors)
    return bool(mma_errors and _MMA_MODULES.search(failure.frames[0].f_globals.get("__name__", "")))


def _faulty_mmas(failure: Failure, target: Target | None, lane_semantics: bool) -> list[Diagnostic]:
    """The errors in the jaxpr's MMAs, unless the passes have had the IR."""
    is_verified = any(map(launches.is_lowering_step, failure.frames))
    if failure.jaxpr is None or is_verified:
        return []
    session = current_session()
    # Once the other fault is mended, the rewrites will take care of theirs.
    will_rewrite = session and session.legalize and not lane_semantics
    found = []
    for equation in user_lines.equations_of(failure.jaxpr):
        product = products.from_equation(equation)
        for rule, finding in mma.check_product(product, target) if product else ():
            where = user_lines.equation_position(equation) or failure.where
            if not (will_rewrite and rule.fix and not finding.help):
                found.append(rule.diagnose(finding, where))
    return list(dict.fromkeys(found))


def _faulty_transfers(failure: Failure) -> list[Diagnostic]:
    """Lane semantics may refuse a value that is too small before it gets to its transfer."""
    found = (
        async_store_size.RULE.diagnose(finding, user_lines.equation_position(e) or failure.where)
        for e in user_lines.equations_of(failure.jaxpr)
        if e.primitive is primitives.async_store_smem_p and (finding := _size_fault(e))
    )
    return list(dict.fromkeys(found))


def _size_fault(equation: Any) -> Finding | None:
    value = equation.invars[0].aval
    size = value.size * dtypes.itemsize_bits(value.dtype) // 8
    description = f"{format_shape(value.shape)} {value.dtype}"
    return async_store_size.check_size(description, size) if value.shape else None


def _transfer_fault(failure: Failure) -> tuple[Rule, Finding] | None:
    equation, text = failure.equation, str(failure.error)
    if equation is not None and equation.primitive is primitives.async_store_smem_p:
        finding = _size_fault(equation)
        if not finding and _TRANSFER_FAULT.search(text):
            finding = Finding(f"async_store_smem cannot transfer the value: {text}")
        if finding and equation.invars[0].aval.shape:
            return async_store_size.RULE, finding
    if not failure.is_the_users and _TRANSFER_SIZE.search(text):
        return async_store_size.RULE, Finding(text)
    return None
