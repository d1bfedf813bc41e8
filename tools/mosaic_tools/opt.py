"""The `mosaic-opt` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes import Diagnostic, DiagnosticError, format_diagnostics, load, run_pipeline
from mosaic_passes.diagnostics import has_errors
from mosaic_passes.loader import decode
from mosaic_tools import expectations, files
from mosaic_tools.options import parse_arguments

_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_VERIFYING_PASSES = ("mosaic-verify", "mosaic-legalize")


class _UsageError(Exception):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for no error, 1 for errors in the input, 2 for a wrong call."""
    try:
        return _run(parse_arguments(list(sys.argv[1:] if argv is None else argv)))
    except _UsageError as error:
        print(f"mosaic-opt: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain when it flushes standard output on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(options: argparse.Namespace) -> int:
    # MLIR's locations hold UTF-8 only, and a path may be any bytes.
    path = os.fsencode(options.input).decode(errors="backslashreplace")
    name = "<stdin>" if path == "-" else path
    if options.emit == "cubin" and options.output == "-" and sys.stdout.isatty():
        raise _UsageError("a cubin is binary; name a file with -o")
    try:
        source = decode(files.read_input(options.input), name)
    except OSError as error:
        raise _UsageError(f"cannot read {name}: {error.strerror}") from None
    except DiagnosticError as error:
        _print_as_text(error.diagnostics, {}, options)
        _print_as_document(error.diagnostics, options)
        return 1

    text = source if isinstance(source, str) else ""
    outputs, reported = [], []
    for chunk in _chunks(text) if options.split_input_file and text else [source]:
        output, diagnostics = _process(chunk, name, options)
        if options.verify_diagnostics:
            comments = chunk if isinstance(chunk, str) else ""
            diagnostics = expectations.mismatches(comments, name, diagnostics)
        _print_as_text(diagnostics, {name: text}, options)
        reported += diagnostics
        outputs.append(output)
    _print_as_document(reported, options)
    failed = has_errors(reported)

    # As with mlir-opt, the parts that passed are printed even so; but a file stays as it was.
    if options.output == "-" or (options.output is not None and not failed):
        try:
            files.write_output(options.output, b"// -----\n".join(outputs))
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _UsageError(f"cannot write {options.output}: {error.strerror}") from None
    return int(failed)


def _chunks(text: str) -> list[str]:
    """The parts of `text`, each led by blank lines that keep its line numbers."""
    chunks, line = [], 0
    for part in _SPLIT_MARKER.split(text):
        chunks.append("\n" * line + part)
        line += part.count("\n")
    return chunks


def _process(
    source: str | bytes, name: str, options: argparse.Namespace
) -> tuple[bytes, list[Diagnostic]]:
    def configure(manager: PassManager) -> None:
        if options.mlir_print_ir_after_all:
            manager.enable_ir_printing(**_print_options(options))
        if options.mlir_timing:
            manager.enable_timing()

    passes, diagnostics = list(options.passes), []
    if options.emit != "mlir" and not (passes and passes[-1] in _VERIFYING_PASSES):
        passes.append("mosaic-verify")
    try:
        module = load(source, name)
        diagnostics = run_pipeline(
            module,
            passes,
            arch=options.arch,
            auto_barriers=options.auto_barriers,
            rules=options.rules,
            configure=configure,
        )
        return (b"" if has_errors(diagnostics) else _emit(module, options)), diagnostics
    except DiagnosticError as error:
        return b"", [*diagnostics, *error.diagnostics]


def _emit(module: ir.Module, options: argparse.Namespace) -> bytes:
    if options.emit != "mlir":
        # Importing JAX takes longer than all that the passes do.
        from mosaic_opt import ToolchainError, modules

        settings: dict[str, Any] = {"rules": options.rules}
        if options.time_limit is not None:
            settings["time_limit"] = options.time_limit or None
        try:
            if options.emit == "ptx":
                return modules.to_ptx(module, options.auto_barriers, **settings).encode()
            if options.emit == "cubin":
                return modules.to_binary(module, options.auto_barriers, **settings).cubin
        except ToolchainError as error:
            raise _UsageError(error) from None
        modules.lower(module, options.auto_barriers, **settings)
    return (module.operation.get_asm(**_print_options(options)).rstrip("\n") + "\n").encode()


def _print_options(options: argparse.Namespace) -> dict[str, bool]:
    return {
        "enable_debug_info": options.mlir_print_debuginfo,
        "print_generic_op_form": options.mlir_print_op_generic,
    }


def _print_as_document(diagnostics: Sequence[Diagnostic], options: argparse.Namespace) -> None:
    """Standard error would not do for what a program reads: JAX and MLIR log there."""
    if options.output_format == "text":
        return
    if document := format_diagnostics(diagnostics, options.output_format):
        files.write_output("-", f"{document}\n".encode())


def _print_as_text(
    diagnostics: Sequence[Diagnostic], sources: dict[str, str], options: argparse.Namespace
) -> None:
    if options.output_format != "text":
        return
    color = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    for diagnostic in diagnostics:
        print(diagnostic.render(color=color, sources=sources), file=sys.stderr)
