"""What stops a simulation."""

from collections.abc import Iterable
from typing import NamedTuple


class Site(NamedTuple):
    """An instruction, and the source position that the `.loc` before it gives."""

    text: str
    ptx_line: int
    file: str | None = None
    line: int | None = None
    column: int | None = None

    @property
    def source_line(self) -> object:
        """Equal for the instructions that come from one line."""
        return (self.file, self.line) if self.file else self.ptx_line


class SimulationError(Exception):
    """A fault in the kernel, or something that the simulator does not model.

    An instruction raises it with a message alone. The engine adds `site` and `threads`.
    """

    rule: str
    # What to do about it, where the rule's usual advice does not apply.
    help: str | None = None

    def __init__(self, message: str, notes: Iterable[tuple[str, Site]] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.notes = tuple(notes)
        self.site: Site | None = None
        # Who executed the instruction, in words.
        self.threads: str | None = None
        # The rule of the PTX ISA that is broken.
        self.because: str | None = None
        # Tells it from others of its rule at the same lines, such as the name of an array.
        self.about: str | None = None

    def __str__(self) -> str:
        lines = [self.message]
        if self.site:
            who = f", {self.threads}" if self.threads else ""
            lines.append(f"at PTX line {self.site.ptx_line}{who}: {self.site.text}")
        lines += [f"{note} (PTX line {site.ptx_line})" for note, site in self.notes]
        return "\n".join(lines)


class Unsupported(SimulationError):
    """PTX that the simulator cannot read or does not model. The kernel may be right."""

    rule = "not-simulated"


# What Python and NumPy raise on operands of a number, kind or size that an instruction cannot have.
MISMATCHES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class InvalidAccess(SimulationError):
    """An address that is out of bounds or misaligned."""

    rule = "invalid-access"


class UndefinedBehavior(SimulationError):
    """Operands or a state for which the PTX ISA gives an instruction no meaning."""

    rule = "undefined-behavior"


class TooManyArrivals(UndefinedBehavior):
    rule = "too-many-arrivals"


class Trap(SimulationError):
    """The kernel aborted itself."""

    rule = "kernel-trap"


class Deadlock(SimulationError):
    rule = "deadlock"


class StepLimit(SimulationError):
    rule = "step-limit"
