"""Builds a kernel again once JAX has refused one of its copies, which no rule had foreseen.

Whether a copy is legal can depend on transforms that only layout inference knows.
"""

import contextvars
import dataclasses
import traceback
from collections.abc import Callable
from typing import TypeVar

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.hook.layout_retry import keep_reasons
from mosaic_opt.jax_internals.releases.patching import bound
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.jax_internals.user_lines import GATHERS_CONSTRAINTS, LOWERS_OP
from mosaic_opt.results.errors import KernelError
from mosaic_passes.analysis import tma
from mosaic_passes.core.diagnostics import Diagnostic, Note, Position
from mosaic_passes.ir.buffers import TMA_COPIES
from mosaic_passes.ir.kernel import kernels_of
from mosaic_passes.ir.ops import position
from mosaic_passes.rules.copies import tma_alignment

_Built = TypeVar("_Built")
_FIX = tma_alignment.RULE.fix
# Each try builds the module anew, so a copy is known by its kind, its line and its array.
_Copy = tuple[str, Position, str]


@dataclasses.dataclass
class _Tries:
    refused: set[_Copy] = dataclasses.field(default_factory=set)
    # A later try must not repeat these.
    reported: list[Diagnostic] = dataclasses.field(default_factory=list)


_tries: contextvars.ContextVar[_Tries | None] = contextvars.ContextVar("copies", default=None)


def build_with_retry(build: Callable[[], _Built]) -> _Built:
    """If a copy cannot be mended, the first failure is raised, as it is about the author's ops."""
    session = current_session()
    if not (session and session.legalize):
        return build()
    first = None
    with bound(_tries, tries := _Tries()):
        while True:
            try:
                return build()
            except Exception as error:
                copy, first = _copy_in(error), first or error
                if isinstance(error, KernelError) and error is not first:
                    keep_reasons(first, _FIX, _reasons_in(error))
                if isinstance(error, KernelError) or copy in tries.refused:
                    break
                if copy is None:
                    raise  # JAX has got past the copies, and another retry may mend this.
                tries.refused.add(copy)
    raise first


def _reasons_in(error: KernelError) -> list[Note]:
    errors = (d for d in error.diagnostics if d.severity == "error")
    declines = (d.message.partition("; cannot ")[2] for d in errors)
    return [Note(f"cannot {decline}") for decline in dict.fromkeys(declines) if decline]


def mark_refused(module: ir.Operation) -> None:
    """For `mosaic-mend-copies`."""
    if (tries := _tries.get()) and tries.refused:
        for op in (op for kernel in kernels_of(module) for op in kernel.ops(*TMA_COPIES)):
            if _key(op) in tries.refused:
                op.attributes[tma.REFUSED] = ir.UnitAttr.get(module.context)


def not_yet_reported(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    if not (tries := _tries.get()):
        return diagnostics
    news = [diagnostic for diagnostic in diagnostics if diagnostic not in tries.reported]
    tries.reported += news
    return news


def _copy_in(error: Exception) -> _Copy | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if LOWERS_OP.runs_in(frame) or GATHERS_CONSTRAINTS.runs_in(frame):
            op = getattr(frame.f_locals.get("op"), "operation", None)
            if op is not None and op.name in TMA_COPIES:
                return _key(op)
    return None


def _key(copy: ir.Operation) -> _Copy:
    return copy.name, position(copy), str(tma.gmem_array(copy).type)
