"""`--verify-diagnostics`: matches diagnostics against `expected-error @below {{...}}` comments."""

import dataclasses
import re
from collections.abc import Iterable

from mosaic_passes import Diagnostic
from mosaic_passes.driver import catalog

RULE = catalog.VERIFY_DIAGNOSTICS.name

_START = re.compile(r"expected-(?:error|warning|remark|note)")
_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclasses.dataclass
class _Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    # None for a diagnostic without a location.
    line: int | None
    written_at: int
    met: bool = False


def mismatches(source: str, name: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that `source` does not expect, and for each that it misses."""
    expectations, errors = _read(source, name)

    def meet(severity: str, text: str, line: int | None) -> bool:
        matching = [
            e
            for e in expectations
            if (e.severity, e.line) == (severity, line) and e.pattern.search(text)
        ]
        if matching:
            min(matching, key=lambda expectation: expectation.met).met = True
        return bool(matching)

    for diagnostic in diagnostics:
        # As in MLIR, an op whose location names another file has no line in this one.
        line = diagnostic.line if diagnostic.file in (name, None) else -1
        if not meet(diagnostic.severity, f"{diagnostic.message} [{diagnostic.rule}]", line):
            message = f"unexpected {diagnostic.severity}: {diagnostic.message}"
            errors.append(dataclasses.replace(diagnostic, severity="error", message=message))
        # A note or a help is part of its diagnostic here, so it may be expected but need not be.
        for text in (*(note.message for note in diagnostic.notes), diagnostic.help or ""):
            meet("note", text, line)
        for note in diagnostic.notes:
            if note.file == name:
                meet("note", note.message, note.line)
    return errors + [
        _error(name, e.written_at, f'expected {e.severity} "{e.text}" was not produced')
        for e in expectations
        if not e.met
    ]


def _error(name: str, line: int, message: str) -> Diagnostic:
    return Diagnostic(RULE, "error", message, name, line)


def _read(source: str, name: str) -> tuple[list[_Expectation], list[Diagnostic]]:
    lines = dict(enumerate(source.split("\n"), start=1))
    found = {n: match for n, line in lines.items() if (match := _EXPECTATION.search(line))}
    expectations, errors = [], []
    for number, match in found.items():
        try:
            pattern = _pattern(match["text"], is_regex=bool(match["regex"]))
        except re.error as error:
            errors.append(_error(name, number, f"invalid regular expression: {error}"))
            continue
        line = _designated_line(number, match["where"], found)
        expectations.append(_Expectation(match["severity"], match["text"], pattern, line, number))
    errors += [
        _error(name, number, "malformed expectation; write expected-error @below {{text}}")
        for number, line in lines.items()
        if number not in found and _START.search(line) and "{{" in line
    ]
    return expectations, errors


def _designated_line(number: int, where: str | None, others: Iterable[int]) -> int | None:
    if where == "unknown":
        return None
    if where not in ("above", "below"):
        return number + int(where or 0)
    # These two skip the lines that hold other expectations.
    while number in others:
        number += 1 if where == "below" else -1
    return number


def _pattern(text: str, *, is_regex: bool) -> re.Pattern[str]:
    """With `-re`, the parts in `{{...}}` are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    return re.compile("".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts)))
