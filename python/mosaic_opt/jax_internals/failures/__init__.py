"""Explains an exception from JAX, for faults that the passes never get to see.

Pallas rejects some kernels while it traces them, and Lane semantics has no dialect IR. The
facts are read from the exception's frames and from the jaxpr, and go through the same rules.
"""

import dataclasses
import importlib
import traceback
from types import ModuleType
from typing import Any

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures import by_message
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.releases import support
from mosaic_opt.results.errors import LOWERING_FAILED
from mosaic_passes import Diagnostic, Note
from mosaic_passes.core.diagnostics import Position, describe_exception
from mosaic_passes.rules.rule import is_limit_of_jax

__all__ = ["buffers", "copies", "explain"]

# The modules that explain, with their topics. Each reads many of JAX's private names, so it is
# imported only when there is a failure, and can drop out alone.
TOPICS = {
    "mma": "an MMA",
    "remote_stores": "an async_store_smem",
    "buffers": "a buffer or a barrier",
    "copies": "a copy",
    "layouts": "a register layout",
}


def __getattr__(name: str) -> ModuleType:
    if name not in TOPICS:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")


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
    equation, where = None, fallback or Position()
    with support.optional("an error that JAX raises may have no line"):
        equations = (user_lines.equation_in(frame) for frame in frames if jaxpr is not None)
        equation = next(filter(None, equations), None)
        found = user_lines.error_position(error, traced)
        where = found or fallback or user_lines.kernel_position(jaxpr)
    failure = Failure(error, frames, where, equation, jaxpr)
    unexplained = Diagnostic(LOWERING_FAILED, "error", describe_exception(error), *where)
    try:
        return _by_rules(failure, lane_semantics, unexplained)
    except Exception as bug:  # JAX's own words must reach the user whatever happens.
        note = Note(f"mosaic-opt failed to explain this: {describe_exception(bug)}")
        return [dataclasses.replace(unexplained, notes=(note,))]


def _by_rules(failure: Failure, lane_semantics: bool, unexplained: Diagnostic) -> list[Diagnostic]:
    def ask(topic: str, question: str, *args: Any) -> Any:
        with support.optional(f"JAX's errors about {TOPICS[topic]} stay in its own words"):
            return getattr(__getattr__(topic), question)(failure, *args)
        return []

    others = ask("mma", "errors_in_jaxpr", lane_semantics)
    if ask("mma", "is_caused_by", others):
        return others
    cause = ask("mma", "explain") or ask("remote_stores", "explain") or by_message.explain(failure)
    if not cause:
        cause = ask("buffers", "explain") or ask("copies", "explain") or ask("layouts", "explain")
        others += ask("remote_stores", "errors_in_jaxpr") if lane_semantics else []
    if cause and not support.is_tested():  # JAX has not got as far as those.
        others = [error for error in others if not is_limit_of_jax(error)]
    return others + (cause or [unexplained])
