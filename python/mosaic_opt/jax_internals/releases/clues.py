"""The functions and the words by which an exception of JAX's is recognised.

When JAX renames one, nothing fails: its explanation just stops appearing. So each is declared
through this module, and a test looks for all of them in the source of the installed release.
"""

import dataclasses
import re
from types import FrameType

from mosaic_passes.core import releases


@dataclasses.dataclass(frozen=True)
class Clue:
    text: str
    # The first release that has it, and the first that no longer does.
    since: tuple[int, ...] = ()
    before: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        DECLARED.append(self)

    @property
    def is_expected(self) -> bool:
        return self.since <= releases.NUMBERS and not (
            self.before and self.before <= releases.NUMBERS
        )


DECLARED: list[Clue] = []


class Function(Clue):
    """`text` is "module:qualified.name"."""

    def runs_in(self, frame: FrameType) -> bool:
        return self.text == f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"


class Words(Clue):
    """`text` is a regular expression, for one message."""

    def found_in(self, message: object) -> re.Match[str] | None:
        return re.search(self.text, str(message))


def functions(module: str, *names: str) -> tuple[Function, ...]:
    return tuple(Function(f"{module}:{name}") for name in names)


def words(*patterns: str) -> tuple[Words, ...]:
    return tuple(map(Words, patterns))
