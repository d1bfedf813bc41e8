"""Finds the user's line in tracebacks and jaxprs."""

import functools
import os
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
from jax._src import core as jax_core
from jax._src import source_info_util
from jax.experimental import mosaic
from jaxlib.mlir import ir

import mosaic_passes
from mosaic_passes.diagnostics import Position, position_of

_NOT_THE_USERS = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(os.path.dirname(__file__)),
        *mosaic_passes.__path__,
        *mosaic.__path__,
        os.path.dirname(os.path.dirname(ir.__file__)),
    )
)


def equations_of(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from equations_of(inner)


@functools.lru_cache(maxsize=1024)
def is_users(filename: str) -> bool:
    return source_info_util.is_user_filename(filename) and not filename.startswith(_NOT_THE_USERS)


def is_part_of_jax(filename: str) -> bool:
    return filename.startswith(os.path.dirname(jax.__file__) + os.sep)


def is_users_code(code: CodeType) -> bool:
    """The constructor that a dataclass generates has no file, and is not the user's."""
    is_generated = (code.co_filename, code.co_name) == ("<string>", "__init__")
    return is_users(code.co_filename) and not is_generated


def equation_position(equation: Any) -> Position | None:
    frames = source_info_util.user_frames(equation.source_info.traceback)
    frame = next((frame for frame in frames if is_users(frame.file_name)), None)
    return frame and Position(frame.file_name, frame.start_line, frame.start_column + 1)


def kernel_position(jaxpr: Any) -> Position:
    equations = equations_of(jaxpr) if jaxpr is not None else ()
    return next(filter(None, map(equation_position, equations)), Position())


def error_position(error: BaseException, traced: bool) -> Position | None:
    """The user's line: in the traceback, or on the equation or op that JAX was working on."""
    summaries = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame, summary in zip(reversed(frames), reversed(summaries), strict=False):
        if is_users_code(frame.f_code):
            column = None if summary.colno is None else summary.colno + 1
            if traced:
                return Position(summary.filename, summary.lineno, column)
        elif isinstance(equation := frame.f_locals.get("eqn"), jax_core.JaxprEqn):
            if where := equation_position(equation):
                return where
        elif frame.f_code.co_name in ("lower_op", "gather_constraints"):
            where = position_of(frame.f_locals["op"].location)
            if where.file:
                return where
    return None
