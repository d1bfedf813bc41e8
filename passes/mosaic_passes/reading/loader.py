"""Reads a module, also one whose `mosaic_gpu` ops the dialect's verifier rejects."""

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Iterator

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.core.capture_record import CaptureRecord
from mosaic_passes.core.diagnostics import Diagnostic, DiagnosticError, from_mlir_error, position_of
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import native_errors, walk
from mosaic_passes.reading import bytecode, input_limits, placeholders, portability, text_encodings
from mosaic_passes.reading.input_limits import BadInput

RULE = "invalid-input"

_UNNAMED_BUFFER = "-"
# Verifier messages for an op that lacks its declared operands, results or attributes.
_MALFORMED = re.compile(
    r"requires (attribute|zero|one|a single)|expected \d+ |operand (count|group)|SegmentSizes"
    r"|failed to satisfy constraint"
)
_WRONG_TYPE = re.compile(r"(operand|result) #\d+ must be")
# What users take for a Mosaic GPU module, by how it shows in a file that does not parse.
_OTHER_KINDS = {
    r"\b(?:stablehlo|mhlo|vhlo)[.\0]|\AHloModule ": "StableHLO or HLO",
    r"\bstable_mosaic_gpu[.\0]": "a kernel that JAX has already lowered and serialized",
    r"// -----// IR Dump ": "a log of passes over already lowered IR",
    r"(?m)^\.version \d": "PTX",
}
CAPTURE_HELP = "save the kernel with mosaic_opt.capture"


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
    with _reading(name):
        input_limits.check_size(data)
        return data if data.startswith(bytecode.MAGIC) else text_encodings.to_text(data)


def load(
    source: str | bytes, name: str = "<input>", context: ir.Context | None = None
) -> ir.Module:
    """Parses text or bytecode. Raises `DiagnosticError` if it is no well-formed module."""
    if isinstance(source, bytes):
        source = decode(source, name)
    with _reading(name), context or new_context(), ir.Location.unknown():
        try:
            module = _parse(_checked_text(source))
        except (BadInput, DiagnosticError):
            _refuse_other_kinds(source if isinstance(source, str) else source.decode("latin-1"))
            raise
        CaptureRecord.read(module.operation)
        _name_locations(module, name)
    return module


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise DiagnosticError([Diagnostic(RULE, "error", str(error), name, error.line)]) from None
    except DiagnosticError as error:
        raise DiagnosticError(
            dataclasses.replace(d, file=name) if d.file in (_UNNAMED_BUFFER, None) else d
            for d in error.diagnostics
        ) from None


def _checked_text(source: str | bytes) -> str:
    input_limits.check_size(source)
    text = bytecode.to_text(source) if isinstance(source, bytes) else source
    input_limits.check_nesting(text)
    return text_encodings.with_readable_locations(text_encodings.normalized(text))


def _refuse_other_kinds(text: str) -> None:
    # A kernel's locations may name anything.
    if "gpu.launch" in text:
        text = text.partition("\n")[0]
    for sign, kind in _OTHER_KINDS.items():
        if re.search(sign, text):
            message = f"this is {kind}, and the passes need a Mosaic GPU module"
            raise DiagnosticError([Diagnostic(RULE, "error", message, help=CAPTURE_HELP)])


def _parse(text: str) -> ir.Module:
    if release := portability.foreign_release(text):
        try:
            return _well_formed(*portability.parse(text, release, RULE))
        except DiagnosticError as error:
            raise DiagnosticError([portability.refusal(error.diagnostics[0], release)]) from None
    with contextlib.suppress(ir.MLIRError):
        return ir.Module.parse(text)
    try:
        module, restored = placeholders.parse_unverified(text)
    except ir.MLIRError as error:
        raise DiagnosticError(_syntax_errors(error, text)) from None
    return _well_formed(module, restored)


def _well_formed(module: ir.Module, restored: list[ir.Operation]) -> ir.Module:
    errors = [error for op in restored for error in _structural_errors(op)]
    first_of_each = {op.name: op for op in reversed(walk(module.operation))}
    errors += [
        Diagnostic(RULE, "error", f"unknown operation '{name}'", *position_of(op.location))
        for name, op in reversed(first_of_each.items())
        if not module.context.is_registered_operation(name)
    ]
    if errors:
        raise DiagnosticError(errors)
    return module


def _syntax_errors(error: ir.MLIRError, text: str) -> list[Diagnostic]:
    first, *others = from_mlir_error(error, RULE)
    lines, line = text.rstrip().split("\n"), first.line or 1
    code = input_limits.STRING_OR_COMMENT.sub("", "".join(lines[line - 1 : line]))
    if first.file != _UNNAMED_BUFFER:
        return [first, *others]
    if odd := re.search(r"[^\t -~]", code):
        name = f"U+{ord(odd[0]):04X} {unicodedata.name(odd[0], '')}".rstrip()
        help_ = f"the line holds {name}, which may stand only in a string or a comment"
    # The definitions of the locations come last.
    elif line >= len(lines) > 1 or "alias was never defined" in first.message:
        help_ = "the file seems to be cut off"
    else:
        return [first, *others]
    return [dataclasses.replace(first, help=help_)]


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
