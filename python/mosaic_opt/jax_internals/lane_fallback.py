"""Lowers a Lane kernel again under Warpgroup semantics, which makes the IR that rewrites need."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic.gpu import core

from mosaic_opt.errors import KernelError
from mosaic_opt.jax_internals import trial_inference
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.session import Session, current_session
from mosaic_passes import Diagnostic, Note
from mosaic_passes.analysis import inferred
from mosaic_passes.catalog import CATALOG

_REMARK = (
    "lowered the kernel under Warpgroup semantics instead of Lane, so that it can be rewritten"
)


def is_lane(options: Any) -> bool:
    return options.lowering_semantics == core.LoweringSemantics.Lane


def lower_with_retry(
    lower: Callable[[Any, tuple[Diagnostic, ...]], Any], options: Any, body: Any
) -> Any:
    """`lower` takes the compiler's options, and remarks to report with the kernel."""
    session = current_session()
    try:
        with inferred.lending(inferred.Inference(trial_inference.infer_on_copy)):
            return lower(options, ())
    except KernelError as error:
        fixable = [d for d in error.diagnostics if _has_rewrite(d)]
        if not (fixable and session and _may_retry(session) and is_lane(options)):
            raise
        first = error
    cause = fixable[0]
    remark = Diagnostic(cause.rule, "remark", _REMARK, cause.file, cause.line, cause.column)
    warpgroup = dataclasses.replace(options, lowering_semantics=core.LoweringSemantics.Warpgroup)
    try:
        with inferred.lending(inferred.Inference(trial_inference.infer_on_copy, True)):
            return lower(warpgroup, (remark,))
    except KernelError as second:
        notes = tuple(
            Note(f"under Warpgroup semantics: {d.message}", d.file, d.line, d.column)
            for d in second.diagnostics
            if d.severity == "error"
        )
    noted = dataclasses.replace(cause, notes=cause.notes + notes)
    raise KernelError(noted if d is cause else d for d in first.diagnostics) from first.__cause__


def _has_rewrite(found: Diagnostic) -> bool:
    entry = CATALOG.get(found.rule)
    return found.severity == "error" and bool(entry and entry.fix)


def _may_retry(session: Session) -> bool:
    """Where Lane is the default, few kernels with a fault could be captured otherwise."""
    return session.legalize or (session.capture and pallas.LANE_IS_DEFAULT)
