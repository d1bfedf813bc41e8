"""A refused and an accepted example for each rule.

`FAMILY/RULE.py.diff` holds both as one program: only the refused example has the lines that start
with `-`, and only the accepted one those with `+`. A `RULE.mlir.diff` is the file kernel.mlir. In
either, a comment with `RUN:` gives a command that follows.
"""

import dataclasses
import functools
import pathlib
import textwrap

_FOLDER = pathlib.Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Example:
    family: str
    is_python: bool
    diff: str

    @property
    def whole_diff(self) -> str:
        """With the preamble."""
        start = textwrap.indent(preamble(), "  ") + "\n\n" if self.is_python else ""
        return start + self.diff

    @property
    def refused(self) -> str:
        return self._without("+")

    @property
    def accepted(self) -> str:
        return self._without("-")

    def _without(self, mark: str) -> str:
        lines = self.whole_diff.splitlines()
        return "".join(f"{line[2:]}\n" for line in lines if not line.startswith(mark))


def preamble() -> str:
    """What every example in Python starts with."""
    return _read(_FOLDER / "preamble.txt")


@functools.cache
def by_rule() -> dict[str, Example]:
    return {
        path.name.partition(".")[0]: Example(path.parent.name, ".py" in path.suffixes, _read(path))
        for path in sorted(_FOLDER.glob("*/*.diff"))
    }


def _read(path: pathlib.Path) -> str:
    return path.read_text(encoding="utf-8").rstrip()
