"""An exception from JAX, and what can be read from it."""

import dataclasses
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from mosaic_opt.jax_internals.releases.clues import Function, Words
from mosaic_opt.jax_internals.user_lines import is_users_code
from mosaic_passes.core.diagnostics import Note, Position

Locals = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Failure:
    error: BaseException
    # Innermost first.
    frames: list[FrameType]
    # The user's line.
    where: Position
    # The jaxpr equation that was being lowered, if any.
    equation: Any
    # The kernel's jaxpr; None while it is being traced, and for a file.
    jaxpr: Any = None

    @property
    def is_the_users(self) -> bool:
        """Whether the user's own code raised the error."""
        return is_users_code(self.frames[0].f_code)

    def says(self, *clues: Words) -> bool:
        return any(clue.found_in(self.error) for clue in clues)

    def locals_of(self, *functions: Function) -> Locals:
        """The locals of the innermost of `functions` on the stack; empty if none is."""
        running = (f for f in self.frames if any(function.runs_in(f) for function in functions))
        return next((frame.f_locals for frame in running), {})


class Reading(NamedTuple):
    """What a reader has found out. The rules judge the description."""

    description: object = None
    # The rule at fault if the description breaks none, and what to say in place of JAX's words.
    rule: str | None = None
    message: str | None = None
    # Replaces the failure's line.
    where: Position | None = None
    notes: tuple[Note, ...] = ()


_Reader = Callable[[Failure, Locals], Reading | None]


class Readers(dict[Function, _Reader]):
    """By the function of JAX that raises. Each reader gets that function's locals."""

    def register(self, *functions: Function) -> Callable[[_Reader], _Reader]:
        def add(reader: _Reader) -> _Reader:
            self.update(dict.fromkeys(functions, reader))
            return reader

        return add

    def read(self, failure: Failure) -> list[Reading | None]:
        raiser = failure.frames[0]
        return [read(failure, raiser.f_locals) for f, read in self.items() if f.runs_in(raiser)]
