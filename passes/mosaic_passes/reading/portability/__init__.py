"""Reads a file that was captured under another release of JAX.

`spellings` covers the syntax, which changes with LLVM, and `ops` the dialect. What has no sure
counterpart in the installed release is refused.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.core import releases
from mosaic_passes.core.capture_record import CaptureRecord
from mosaic_passes.core.diagnostics import Diagnostic, DiagnosticError, Note, from_mlir_error
from mosaic_passes.reading import placeholders

_VERSION = re.compile(r'mosaic_opt\.capture = \{[^{}]*\bjax_version = "(\d[\w.+-]{0,40})"')


def foreign_release(text: str) -> str | None:
    """The release that captured `text`, unless it is the installed one."""
    found = _VERSION.search(text)
    return found[1] if found and _is_foreign(found[1]) else None


def _is_foreign(release: str) -> bool:
    return releases.numbers_of(release) != releases.NUMBERS


def parse(text: str, release: str, rule: str) -> tuple[ir.Module, list[ir.Operation]]:
    """Like `placeholders.parse_unverified`. Raises `DiagnosticError` under the name `rule`."""
    # The op classes that they import would slow the start for every other file.
    from mosaic_passes.reading.portability import ops, spellings

    text, untried = spellings.with_installed_operands(text), dict(spellings.RESPELLINGS)
    while True:
        try:
            module, restored = placeholders.parse_unverified(text)
            break
        except ir.MLIRError as error:
            errors = from_mlir_error(error, rule)
        lines, number = text.split("\n"), errors[0].line or 0
        refused = lines[number - 1] if 0 < number <= len(lines) else ""
        pattern = next((each for each in untried if re.search(each, refused)), None)
        if pattern is None:
            raise DiagnosticError(errors)
        text = re.sub(pattern, untried.pop(pattern), text)
    return module, ops.adapt(module.operation, restored, release, rule)


def refusal(first: Diagnostic, release: str) -> Diagnostic:
    """One error, in place of all that the other release's forms have caused."""
    message = f"{_describe(release)}, and cannot be read: {first.message}"
    help_ = f"capture the kernel again, or install jax=={release}"
    return dataclasses.replace(first, message=message, help=help_)


@contextlib.contextmanager
def naming_releases(module: ir.Module) -> Iterator[None]:
    """The other release might have lowered what this one cannot, so an error names both."""
    record = CaptureRecord.read(module.operation)
    try:
        yield
    except DiagnosticError as error:
        if not (record and _is_foreign(record.jax_version)):
            raise
        note = Note(_describe(record.jax_version))
        noted = (dataclasses.replace(d, notes=(*d.notes, note)) for d in error.diagnostics)
        raise type(error)(noted) from error.__cause__


def _describe(release: str) -> str:
    return f"the file was captured under JAX {release}, but JAX {releases.INSTALLED} is installed"
