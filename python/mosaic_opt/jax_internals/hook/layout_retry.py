"""Builds a kernel again with layouts that a rewrite chooses, once JAX has found none.

Only JAX can tell whether it finds layouts, and a kernel for which it does must stay as it is.
"""

import contextvars
import dataclasses
import functools
import traceback
from collections.abc import Callable
from typing import TypeVar

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.inference import INFERS, STRIDED_VECTORS, allow_for_aftermath
from mosaic_opt.jax_internals.releases.patching import bound
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.jax_internals.user_lines import LOWERS_OP
from mosaic_opt.results.errors import KernelError
from mosaic_passes import Diagnostic, Note
from mosaic_passes.core.diagnostics import describe_exception, has_errors
from mosaic_passes.driver.catalog import CATALOG
from mosaic_passes.ir.vectors import vectors_of
from mosaic_passes.rules.layout.layout_inference import FIX, NO_LAYOUTS, as_refused
from mosaic_passes.rules.rule import JAX_LIMIT

_Built = TypeVar("_Built")
_REASONS = "mosaic_opt_reasons"


@dataclasses.dataclass
class _Tries:
    has_failed: bool = False
    # The second try must not repeat these.
    reported: list[Diagnostic] = dataclasses.field(default_factory=list)
    on_success: Callable[[], None] = lambda: None


_tries: contextvars.ContextVar[_Tries | None] = contextvars.ContextVar("tries", default=None)


def build_with_retry(build: Callable[[], _Built]) -> _Built:
    """If the second try fails too, the first failure is raised, as it is about the author's ops."""
    session = current_session()
    if not (session and session.legalize):
        return build()
    with bound(_tries, tries := _Tries()):
        try:
            return build()
        except Exception as error:
            if not _may_be_of_layouts(error):
                raise
            first, tries.has_failed = error, True
        allow_for_aftermath()
        try:
            built = build()
        except KernelError as error:
            reasons = [note for each in error.diagnostics for note in _as_notes(each)]
        except Exception as error:
            reasons = [Note(f"cannot {FIX}: JAX then raises {describe_exception(error)}")]
        else:
            tries.on_success()
            return built
    keep_reasons(first, FIX, reasons)
    raise first


def keep_reasons(error: Exception, fix: str | None, reasons: list[Note]) -> None:
    """They say why a later try could not `fix` what the error is about."""
    vars(error).setdefault(_REASONS, {})[fix] = reasons


def _as_notes(diagnostic: Diagnostic) -> list[Note]:
    if diagnostic.severity != "error":
        return []
    causes = (note for note in diagnostic.notes if not note.message.startswith(JAX_LIMIT))
    return [Note(diagnostic.message.removeprefix(f"{NO_LAYOUTS}; ")), *causes]


def _may_be_of_layouts(error: Exception) -> bool:
    """Inference accepts more than the lowering of an op on values can do."""
    return STRIDED_VECTORS in str(error) or any(
        INFERS.runs_in(frame) or (LOWERS_OP.runs_in(frame) and vectors_of(frame.f_locals["op"]))
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def run_passes(
    module: ir.Module | None,
    run_first: Callable[[], list[Diagnostic]],
    run: Callable[..., list[Diagnostic]],
) -> list[Diagnostic]:
    """The layouts come last, since every other rewrite adds values. `run` is `run_pipeline`.

    A `module` of None stands for one under Lane semantics, which has no layouts to choose.
    """
    found, tries = run_first(), _tries.get()
    if has_errors(found) or not (module and tries and tries.has_failed):
        return found
    with as_refused(module.operation):
        last = run(["mosaic-legalize"], jax_limits="error")
    return [*found, *(d for d in last if d.severity == "remark" or d not in found)]


def report(diagnostics: list[Diagnostic], tell: Callable[[list[Diagnostic]], None]) -> None:
    """The second try tells only what is new, and only once it has succeeded."""
    if (tries := _tries.get()) and tries.has_failed:
        news = [diagnostic for diagnostic in diagnostics if diagnostic not in tries.reported]
        tries.on_success = functools.partial(tell, news)
        return
    if tries:
        tries.reported = diagnostics
    tell(diagnostics)


def with_reasons(explained: list[Diagnostic], error: Exception) -> list[Diagnostic]:
    """Adds why the second try has failed, to the errors that it was to mend."""
    by_fix = dict(getattr(error, _REASONS, {}))
    reasons = (by_fix.pop(CATALOG[d.rule].fix, ()) if d.rule in CATALOG else () for d in explained)
    return [
        dataclasses.replace(d, notes=(*d.notes, *own))
        for d, own in zip(explained, reasons, strict=True)
    ]
