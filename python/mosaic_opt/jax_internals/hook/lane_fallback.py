"""Lowers a Lane kernel again under Warpgroup semantics, which makes the IR that rewrites need.

That is done only if each of its statements is known to mean the same there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from mosaic_opt.jax_internals import inference, user_lines
from mosaic_opt.jax_internals.hook import lane_agreement
from mosaic_opt.jax_internals.marks import bool_casts, signedness, wrapping_casts
from mosaic_opt.jax_internals.releases import pallas, support
from mosaic_opt.jax_internals.session import Mode, Session, current_session
from mosaic_opt.results.errors import LOWERING_FAILED, KernelError
from mosaic_passes import Diagnostic, Note
from mosaic_passes.driver.catalog import CATALOG
from mosaic_passes.rules.async_store import signed_comparison
from mosaic_passes.rules.layout import layout_inference
from mosaic_passes.rules.memory import union_transforms
from mosaic_passes.rules.mma import unsigned_operands
from mosaic_passes.rules.values import (
    atomic_signed,
    cast_to_bool,
    tmem_load_unsigned,
    unsupported_primitive,
)

_REMARK = (
    "lowered the kernel under Warpgroup semantics instead of Lane, so that it can be rewritten"
)
_DECLINED = "cannot rewrite this Lane kernel, which would need Warpgroup semantics"
# Lane semantics infers no layouts, and has many ways to say that a value's own will not do.
_MAY_BE_OF_LAYOUTS = (LOWERING_FAILED, unsupported_primitive.RULE.name)
_SIGN_RULES = (
    unsigned_operands.RULE,
    atomic_signed.RULE,
    signed_comparison.RULE,
    tmem_load_unsigned.RULE,
)


def lower_with_retry(
    lower: Callable[[Any, tuple[Diagnostic, ...]], Any], options: Any, body: Any
) -> Any:
    """`lower` takes the compiler's options, and remarks to report with the kernel."""
    session = current_session()
    try:
        with inference.lent_to_passes():
            return lower(options, ())
    except KernelError as error:
        fixable = [d for d in error.diagnostics if _has_rewrite(d)]
        doubtful = [d for d in error.diagnostics if d.rule in _MAY_BE_OF_LAYOUTS]
        if not (session and _may_retry(session) and pallas.is_lane(options)):
            raise
        if not (fixable or (doubtful and session.legalize)):
            raise
        first = error
    cause = (
        fixable[0] if fixable else dataclasses.replace(doubtful[0], rule=layout_inference.RULE.name)
    )
    if not (notes := _differences(body, _setting(session, options))):
        remark = Diagnostic(cause.rule, "remark", _REMARK, cause.file, cause.line, cause.column)
        try:
            with inference.lent_to_passes(written_for_lane=True):
                return lower(pallas.under_warpgroup_semantics(options), (remark,))
        except KernelError as second:
            notes = tuple(
                Note(f"under Warpgroup semantics: {d.message}", d.file, d.line, d.column)
                for d in second.diagnostics
                if d.severity == "error"
            )
    noted = dataclasses.replace(cause, notes=cause.notes + notes)
    raise KernelError(noted if d is cause else d for d in first.diagnostics) from first.__cause__


def declined_without_pallas(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """The body of an `as_gpu_kernel` kernel is written for one semantics, and cannot fall back."""
    note = Note(
        f"{_DECLINED}: as_gpu_kernel takes that as thread_semantics, for a body that is written "
        "with the ops of mgpu.dialect"
    )
    return [
        dataclasses.replace(d, notes=(*d.notes, note)) if _has_rewrite(d) else d
        for d in diagnostics
    ]


def _setting(session: Session, options: Any) -> lane_agreement.Setting:
    checks_signs = session.rules.off.isdisjoint(rule.name for rule in _SIGN_RULES)
    checks_unions = union_transforms.RULE.name not in session.rules.off
    return lane_agreement.Setting(
        auto_barriers=not options.unsafe_no_auto_barriers,
        keeps_signs=checks_signs and signedness.MARKS.is_in_place and signedness.MENDS.is_in_place,
        keeps_casts=cast_to_bool.RULE.name not in session.rules.off
        and all(marks.PATCHES.is_in_place for marks in (bool_casts, wrapping_casts)),
        # A captured file does not say that its kernel was written for Lane semantics.
        keeps_unions=checks_unions
        and session.mode is not Mode.CAPTURE
        and inference.is_available(),
    )


def _differences(body: Any, setting: lane_agreement.Setting) -> tuple[Note, ...]:
    """A note for each statement that may mean something else under Warpgroup semantics."""
    with support.optional("a Lane kernel is not rewritten"):
        notes = (
            Note(f"{_DECLINED}: {difference}", *(user_lines.equation_position(equation) or ()))
            for equation in user_lines.equations_of(body)
            if (difference := lane_agreement.difference(equation, setting))
        )
        return tuple(dict.fromkeys(notes))
    return (Note(f"{_DECLINED}: the kernel's statements cannot be read"),)


def _has_rewrite(found: Diagnostic) -> bool:
    if found.rule == unsupported_primitive.RULE.name:
        return unsupported_primitive.has_rewrite(found)
    entry = CATALOG.get(found.rule)
    return found.severity == "error" and bool(entry and entry.fix)


def _may_retry(session: Session) -> bool:
    """Where Lane is the default, few kernels with a fault could be captured otherwise."""
    return session.legalize or (session.mode is Mode.CAPTURE and pallas.LANE_IS_DEFAULT)
