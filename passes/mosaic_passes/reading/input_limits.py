"""Limits on an input, checked before MLIR sees it: its parser and printer recurse without any."""

import itertools
import re

MAX_BYTES = 256 * 2**20
MAX_NESTING = 128
# An alias nests what it names, so a long call stack is a deep location.
MAX_NESTING_THROUGH_ALIASES = 4096
MAX_AFFINE_CHARACTERS = 2048

STRING_OR_COMMENT = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//[^\n]*')
_STEPS = bytes.maketrans(b"([{<)]}>", b"\x01" * 4 + b"\xff" * 4)
_OTHER_BYTES = bytes(set(range(256)) - set(b"([{<)]}>"))
_ALIAS = re.compile(r"[#!][\w$.-]+")
_DEFINITION = re.compile(rf"({_ALIAS.pattern})\s*=")
_LONG_AFFINE = re.compile(rf"affine_(?:map|set)\s*<[^>]{{{MAX_AFFINE_CHARACTERS}}}")


class BadInput(Exception):
    """Why an input cannot be read, and on which line."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def check_size(source: str | bytes) -> None:
    if len(source) > MAX_BYTES:
        raise BadInput(f"the input is larger than the limit of {MAX_BYTES // 2**20} MiB")


def check_nesting(text: str) -> None:
    code = _code(text)
    deepest = max(_depths(code))
    if deepest > MAX_NESTING:
        message = f"brackets are nested deeper than the limit of {MAX_NESTING}"
        raise BadInput(message, _first_deep_line(code))
    if match := _LONG_AFFINE.search(code):
        message = f"an affine map is longer than the limit of {MAX_AFFINE_CHARACTERS} characters"
        raise BadInput(message, code.count("\n", 0, match.start()) + 1)
    _check_aliases(code, deepest)


def _code(text: str) -> str:
    """`text` without what only looks like a bracket."""
    code = STRING_OR_COMMENT.sub("", text)
    return code.replace("->", "").replace(" <=", "").replace(" >=", "")


def _depths(code: str, start: int = 0) -> list[int]:
    steps = code.encode(errors="replace").translate(_STEPS, _OTHER_BYTES)
    return list(itertools.accumulate(memoryview(steps).cast("b"), initial=start))


def _first_deep_line(code: str) -> int | None:
    depths = [0]
    for number, line in enumerate(code.split("\n"), start=1):
        if max(depths := _depths(line, depths[-1])) > MAX_NESTING:
            return number
    return None


def _brackets(code: str) -> int:
    return sum(map(code.count, "([{<"))


def _check_aliases(code: str, deepest: int) -> None:
    _, *pieces = _DEFINITION.split(code)
    # No chain of aliases has more brackets than all of them. The module follows the longest.
    longest = max(pieces, key=len, default="")
    if _brackets("".join(pieces)) - _brackets(longest) + deepest <= MAX_NESTING_THROUGH_ALIASES:
        return
    depths: dict[str, int] = {}
    for alias, rest in zip(pieces[::2], pieces[1::2], strict=True):
        named = max((depths.get(name, 0) for name in _ALIAS.findall(rest)), default=0)
        # The number of brackets bounds their depth, and is quicker to find.
        depths[alias] = named + min(_brackets(rest), deepest)
        if depths[alias] > MAX_NESTING_THROUGH_ALIASES:
            limit = MAX_NESTING_THROUGH_ALIASES
            raise BadInput(f"the alias {alias} is nested deeper than the limit of {limit}")
