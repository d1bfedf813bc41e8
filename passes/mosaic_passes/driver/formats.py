"""Diagnostics as text, JSON, SARIF 2.1.0 or GitHub Actions annotations."""

import dataclasses
import json
import os
import pathlib
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mosaic_passes.core.diagnostics import Diagnostic, Note, has_errors, position_prefix, printable
from mosaic_passes.driver.catalog import CATALOG, description, summary

_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_SARIF_LEVELS = {"error": "error", "warning": "warning", "remark": "note"}
_SOURCE_ROOT = "%SRCROOT%"
_GITHUB_COMMANDS = {"error": "error", "warning": "warning", "remark": "notice"}


def format_diagnostics(diagnostics: Iterable[Diagnostic], output_format: str = "text") -> str:
    """One document in `output_format`, without a final newline."""
    if output_format not in FORMATS:
        choices = ", ".join(FORMATS)
        raise ValueError(f"unknown output format {output_format!r}; choose one of {choices}")
    return FORMATS[output_format](list(diagnostics))


def _json(diagnostics: Sequence[Diagnostic]) -> str:
    entries = [dataclasses.asdict(diagnostic) for diagnostic in diagnostics]
    return json.dumps({"ok": not has_errors(diagnostics), "diagnostics": entries}, indent=2)


def _project_path(file: str) -> pathlib.Path:
    """Code hosts match a file by its path in the checkout, taken to be the working directory."""
    path, root = pathlib.Path(os.path.abspath(file)), pathlib.Path.cwd()
    return path.relative_to(root) if path.is_relative_to(root) else path


def _body(diagnostic: Diagnostic, notes: Iterable[Note]) -> str:
    lines = [diagnostic.message]
    lines += [f"{position_prefix(note)}note: {note.message}" for note in notes]
    if diagnostic.help:
        lines.append(f"help: {diagnostic.help}")
    return "\n".join(lines)


def _sarif(diagnostics: Sequence[Diagnostic]) -> str:
    import importlib.metadata  # Slow to import.

    names = list(dict.fromkeys(diagnostic.rule for diagnostic in diagnostics))
    driver = {
        "name": "mosaic-opt",
        "version": importlib.metadata.version("mosaic-opt"),
        "rules": [_sarif_rule(name) for name in names],
    }
    run = {
        "tool": {"driver": driver},
        "originalUriBaseIds": {
            _SOURCE_ROOT: {"uri": pathlib.Path.cwd().as_uri().removesuffix("/") + "/"}
        },
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(d, names.index(d.rule)) for d in diagnostics],
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_rule(name: str) -> dict[str, Any]:
    if not (rule := CATALOG.get(name)):
        return {"id": name}
    return {
        "id": name,
        "shortDescription": _sarif_message(summary(rule)),
        "fullDescription": _sarif_message(description(rule)),
        "help": _sarif_message(rule.help or summary(rule)),
        "defaultConfiguration": {"level": _SARIF_LEVELS[rule.severity]},
    }


def _sarif_result(diagnostic: Diagnostic, rule_index: int) -> dict[str, Any]:
    # A viewer shows a related location only in a file, so the other notes join the message.
    unplaced = [note for note in diagnostic.notes if not note.file]
    placed = [note for note in diagnostic.notes if note.file]
    return {
        "ruleId": diagnostic.rule,
        "ruleIndex": rule_index,
        "level": _SARIF_LEVELS[diagnostic.severity],
        "message": _sarif_message(_body(diagnostic, unplaced)),
        "locations": [_sarif_location(diagnostic)] if diagnostic.file else [],
        "relatedLocations": [
            {"id": index, "message": _sarif_message(note.message), **_sarif_location(note)}
            for index, note in enumerate(placed)
        ],
    }


def _sarif_message(text: str) -> dict[str, str]:
    """Even in plain text, SARIF reads `{0}` as a placeholder and `[a](b)` as a link."""
    text = printable(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[][\\]", r"\\\g<0>", text) if "](" in text else text}


def _sarif_location(where: Diagnostic | Note) -> dict[str, Any]:
    path = _project_path(where.file or "")
    uri = urllib.parse.quote(os.fsencode(path))
    artifact = {"uri": uri, "uriBaseId": _SOURCE_ROOT}
    physical: dict[str, Any] = {
        "artifactLocation": {"uri": f"file://{uri}"} if path.is_absolute() else artifact
    }
    if where.line:
        physical["region"] = {"startLine": where.line}
        if where.column:
            physical["region"]["startColumn"] = where.column
    return {"physicalLocation": physical}


def _github_annotation(diagnostic: Diagnostic) -> str:
    properties: dict[str, object] = {"title": diagnostic.rule}
    if diagnostic.file:
        properties["file"] = _project_path(diagnostic.file)
        if diagnostic.line:
            properties |= {"line": diagnostic.line, "col": diagnostic.column}
    fields = [f"{k}={_github_escape(str(v), ':,')}" for k, v in properties.items() if v]
    message = _github_escape(_body(diagnostic, diagnostic.notes))
    return f"::{_GITHUB_COMMANDS[diagnostic.severity]} {','.join(fields)}::{message}"


def _github_escape(text: str, separators: str = "") -> str:
    """A raw line break would let the rest of the text pass for a workflow command."""
    special = "%\r\n" + separators
    return printable("".join(f"%{ord(c):02X}" if c in special else c for c in text))


FORMATS: dict[str, Callable[[Sequence[Diagnostic]], str]] = {
    "text": lambda diagnostics: "\n".join(map(str, diagnostics)),
    "json": _json,
    "sarif": _sarif,
    "github": lambda diagnostics: "\n".join(map(_github_annotation, diagnostics)),
}
