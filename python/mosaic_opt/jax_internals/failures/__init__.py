"""Explains an exception from JAX, for faults that the passes never get to see.

Pallas rejects some kernels while it traces them, and Lane semantics has no dialect IR. The modules
here read descriptions from the jaxpr and from the exception's frames, for the rules to judge.
"""

import dataclasses
import importlib
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from mosaic_opt.jax_internals import devices, user_lines
from mosaic_opt.jax_internals.failures.by_message import read_message
from mosaic_opt.jax_internals.failures.failure import Failure, Reading
from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.results.errors import LOWERING_FAILED
from mosaic_passes import Diagnostic, Note
from mosaic_passes.core.diagnostics import Position, describe_exception
from mosaic_passes.driver.catalog import CATALOG
from mosaic_passes.rules import Fault, faults_in
from mosaic_passes.rules.rule import JAX_LIMIT, Finding, is_limit_of_jax

__all__ = ["buffers", "copies", "explain"]

# The modules that read, with their topics. Each reads many of JAX's private names, so it is
# imported only when there is a failure, and can drop out alone.
TOPICS = {
    "targets": "what a GPU lacks",
    "mma": "an MMA",
    "remote_stores": "an async_store_smem",
    "buffers": "a buffer or a barrier",
    "copies": "a copy",
    "launch": "a launch",
    "layouts": "a register layout",
    "primitives": "a primitive that it cannot lower",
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
        where = where if where.file else user_lines.body_position(frames)
    failure = Failure(error, frames, where, equation, jaxpr)
    unexplained = Diagnostic(LOWERING_FAILED, "error", describe_exception(error), *where)
    try:
        return _by_rules(failure, lane_semantics, unexplained)
    except Exception as bug:  # JAX's own words must reach the user whatever happens.
        note = Note(f"mosaic-opt failed to explain this: {describe_exception(bug)}")
        return [dataclasses.replace(unexplained, notes=(note,))]


def _by_rules(failure: Failure, lane_semantics: bool, unexplained: Diagnostic) -> list[Diagnostic]:
    def read(*topics: str) -> list[Diagnostic]:
        return _first_error((r for topic in topics for r in _ask(topic, "read", failure)), failure)

    others = _errors_in_jaxpr("mma", failure, lane_semantics)
    if _ask("mma", "is_caused_by", failure, others):
        return others
    missing = _ask("primitives", "read_missing", failure, lane_semantics)
    cause = [error for reading in missing for error in _first_error([reading], failure)]
    cause = (
        cause
        or read("targets", "mma", "remote_stores")
        or _first_error(read_message(failure), failure)
    )
    if not cause:
        cause = read("buffers", "copies", "launch") or _ask("layouts", "explain", failure)
        cause = cause or read("primitives")
        # Lane semantics may refuse a value that is too small before it gets to its transfer.
        others += _errors_in_jaxpr("remote_stores", failure, True) if lane_semantics else []
    if cause and not support.is_tested():  # JAX has not got as far as those.
        others = [error for error in others if not is_limit_of_jax(error)]
    return others + (cause or [unexplained])


def _ask(topic: str, question: str, *args: Any) -> Any:
    with support.optional(f"JAX's errors about {TOPICS[topic]} stay in its own words"):
        return getattr(__getattr__(topic), question)(*args)
    return []


def _first_error(readings: Iterable[Reading | None], failure: Failure) -> list[Diagnostic]:
    for description, rule, message, where, notes in filter(None, readings):
        faults = faults_in(description)
        if rule:
            faults.append(Fault(CATALOG[rule], Finding(message or str(failure.error))))
        if faults:
            found = faults[0].finding
            found = dataclasses.replace(found, notes=(*found.notes, *notes))
            if faults[0].rule.blames_hardware(found) and devices.is_unknown_gpu():
                found = dataclasses.replace(found, limit=JAX_LIMIT)
            return [
                faults[0].rule.diagnose(found, where if where and where.file else failure.where)
            ]
    return []


def _errors_in_jaxpr(topic: str, failure: Failure, lane_semantics: bool) -> list[Diagnostic]:
    """None if the passes have had the IR."""
    if failure.jaxpr is None or any(map(launches.is_lowering_step, failure.frames)):
        return []
    session = current_session()
    # Once the other fault is mended, the rewrites will take care of theirs.
    will_rewrite = session and session.legalize and not lane_semantics
    found = (
        fault.rule.diagnose(fault.finding, user_lines.equation_position(equation) or failure.where)
        for equation, *descriptions in _ask(topic, "read_jaxpr", failure.jaxpr)
        for fault in faults_in(*descriptions)
        if not (will_rewrite and fault.rule.fix and not fault.finding.help)
        and not (fault.rule.blames_hardware(fault.finding) and devices.is_unknown_gpu())
    )
    return list(dict.fromkeys(found))
