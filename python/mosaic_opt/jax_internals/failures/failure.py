"""An exception from JAX, with what is known about where it came from."""

import dataclasses
from collections.abc import Mapping
from types import FrameType
from typing import Any

from mosaic_opt.jax_internals.releases.clues import Function, Words, any_found
from mosaic_opt.jax_internals.user_lines import is_users_code
from mosaic_passes.core.diagnostics import Position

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
        return any_found(clues, self.error)

    def locals_of(self, *functions: Function) -> Locals:
        """The locals of the innermost of `functions` on the stack; empty if none is."""
        running = (f for f in self.frames if any(function.runs_in(f) for function in functions))
        return next((frame.f_locals for frame in running), {})
