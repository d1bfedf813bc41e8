"""The `mosaic-opt` command."""

import argparse
import dataclasses
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes import Diagnostic, DiagnosticError, format_diagnostics, load, run_pipeline
from mosaic_passes.diagnostics import Note, has_errors, printable
from mosaic_passes.loader import RULE, decode
from mosaic_tools import expectations, files
from mosaic_tools.options import UsageError, parse_arguments
from mosaic_tools.outputs import SEPARATOR, Outputs

if TYPE_CHECKING:
    from mosaic_opt import CompiledKernel

_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_VERIFYING_PASSES = ("mosaic-verify", "mosaic-legalize")


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for no error, 1 for errors in the input, 2 for a wrong call."""
    try:
        return _run(parse_arguments(list(sys.argv[1:] if argv is None else argv)))
    except UsageError as error:
        return _complain(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain when it flushes standard output on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(options: argparse.Namespace) -> int:
    outputs = Outputs(options.inputs, options.output, options.emit)
    reported: list[Diagnostic] = []
    status = 0
    for path in options.inputs:
        name = files.display_name(path)
        try:
            output, diagnostics = _process_file(path, name, options)
            reported += diagnostics
            outputs.write(path, output, failed=has_errors(diagnostics))
        except UsageError as error:
            status = _complain(error)
            reported.append(Diagnostic(RULE, "error", str(error), name))
    _print_as_document(reported, options)
    return status or int(has_errors(reported))


def _complain(error: UsageError) -> int:
    print(f"mosaic-opt: error: {printable(str(error))}", file=sys.stderr)
    return 2


def _process_file(
    path: str, name: str, options: argparse.Namespace
) -> tuple[bytes, list[Diagnostic]]:
    try:
        source = decode(files.read_input(path), name)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except DiagnosticError as error:
        _print_as_text(error.diagnostics, {}, options)
        return b"", list(error.diagnostics)

    text = source if isinstance(source, str) else ""
    outputs, reported = [], []
    for chunk in _chunks(text) if options.split_input_file and text else [source]:
        output, diagnostics = _process(chunk, name, options)
        if options.verify_diagnostics:
            comments = chunk if isinstance(chunk, str) else ""
            diagnostics = expectations.mismatches(comments, name, diagnostics)
        if len(options.inputs) > 1:
            diagnostics = [_naming_input(diagnostic, name) for diagnostic in diagnostics]
        _print_as_text(diagnostics, {name: text}, options)
        reported += diagnostics
        outputs.append(output)
    return SEPARATOR.join(outputs), reported


def _naming_input(diagnostic: Diagnostic, name: str) -> Diagnostic:
    """A Python line does not tell apart the files that were captured from it."""
    if diagnostic.file in (name, None):
        return dataclasses.replace(diagnostic, file=name)
    return dataclasses.replace(diagnostic, notes=(*diagnostic.notes, Note("in this input", name)))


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
            if options.emit != "lowered":
                settings["max_spill_bytes"] = options.max_spill_bytes
                kernel = modules.to_binary(module, options.auto_barriers, **settings)
                return _compiled_as(options.emit, kernel)
        except ToolchainError as error:
            raise UsageError(error) from None
        modules.lower(module, options.auto_barriers, **settings)
    return (module.operation.get_asm(**_print_options(options)).rstrip("\n") + "\n").encode()


def _compiled_as(kind: str, kernel: "CompiledKernel") -> bytes:
    if kind == "resources":
        name = printable(kernel.name)
        return f"kernel {name}, for {kernel.resources.arch}\n{kernel.resources}\n".encode()
    if kind == "resources-json":
        return f"{kernel.resources.to_json(name=kernel.name)}\n".encode()
    return kernel.cubin if kind == "cubin" else kernel.ptx.encode()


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
