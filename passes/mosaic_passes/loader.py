"""Reads a module, also one whose `mosaic_gpu` ops the dialect's verifier rejects."""

import codecs
import dataclasses
import re

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes import placeholders
from mosaic_passes.analysis.mma import Mma
from mosaic_passes.analysis.ops import native_errors, walk
from mosaic_passes.capture_record import CaptureRecord
from mosaic_passes.diagnostics import Diagnostic, DiagnosticError, from_mlir_error, position_of

RULE = "invalid-input"

_BYTECODE_MAGIC = b"ML\xefR"
_UNNAMED_BUFFER = "-"
# Verifier messages for an op that lacks its declared operands, results or attributes.
_MALFORMED = re.compile(
    r"requires (attribute|zero|one|a single)|expected \d+ |operand (count|group)|SegmentSizes"
    r"|failed to satisfy constraint"
)
_WRONG_TYPE = re.compile(r"(operand|result) #\d+ must be")


def new_context() -> ir.Context:
    """A context with every dialect that a Mosaic GPU module uses."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    context.enable_multithreading(False)
    mosaic_gpu.register_dialect(context)
    return context


def decode(data: bytes, name: str) -> str | bytes:
    """The text in `data`, or `data` itself if it is MLIR bytecode."""
    if data.startswith(_BYTECODE_MAGIC):
        return data
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"the file is neither MLIR bytecode nor UTF-8 or UTF-16 text (byte {error.start})"
        raise DiagnosticError([Diagnostic(RULE, "error", message, name)]) from None
    return re.sub(r"\r\n?", "\n", text)


def load(
    source: str | bytes, name: str = "<input>", context: ir.Context | None = None
) -> ir.Module:
    """Parses text or bytecode. Raises `DiagnosticError` if it is no well-formed module."""
    if isinstance(source, bytes):
        source = decode(source, name)
    with context or new_context(), ir.Location.unknown():
        try:
            module = _parse(source)
            CaptureRecord.read(module.operation)
        except DiagnosticError as error:
            raise DiagnosticError(
                dataclasses.replace(d, file=name) if d.file in (_UNNAMED_BUFFER, None) else d
                for d in error.diagnostics
            ) from None
        _name_locations(module, name)
    return module


def _parse(source: str | bytes) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        if isinstance(source, bytes):
            raise DiagnosticError(from_mlir_error(error, RULE)) from None
    try:
        module, restored = placeholders.parse_unverified(source)
    except ir.MLIRError as error:
        raise DiagnosticError(from_mlir_error(error, RULE)) from None
    errors = [error for op in restored for error in _structural_errors(op)]
    errors += [
        Diagnostic(RULE, "error", f"unknown operation '{op.name}'", *position_of(op.location))
        for op in walk(module.operation)
        if not module.context.is_registered_operation(op.name)
    ]
    if errors:
        raise DiagnosticError(errors)
    return module


def _structural_errors(op: ir.Operation) -> list[Diagnostic]:
    """The faults that leave `op` too broken for the analyses to read."""
    return [
        error
        for error in native_errors(op, RULE)
        if _MALFORMED.search(error.message)
        or (_WRONG_TYPE.search(error.message) and not Mma.of(op))
    ]


def _name_locations(module: ir.Module, name: str) -> None:
    for op in walk(module.operation):
        old = op.location
        if isinstance(old, ir.FileLineColLoc) and old.filename == _UNNAMED_BUFFER:
            op.location = ir.Location.file(name, old.start_line, old.start_col)
