"""Takes each input through the passes, and reports on all of them."""

import argparse
import contextlib
import dataclasses
import functools
import os
import signal
import sys
from collections.abc import Generator, Sequence

from jaxlib.mlir._mlir_libs import _mlir

from mosaic_passes import Diagnostic, format_diagnostics
from mosaic_passes.core.diagnostics import Note, has_errors, printable, wants_color
from mosaic_passes.reading.loader import RULE
from mosaic_tools.common import files
from mosaic_tools.opt import isolation
from mosaic_tools.opt.options import UsageError, parse_arguments
from mosaic_tools.opt.outputs import Outputs
from mosaic_tools.opt.processing import Outcome, process_file, unforeseen


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for no error, 1 for errors in the input, 2 for a wrong call.

    Without `argv` it is the process's own command, and so may handle signals and fork.
    """
    if argv is None:
        isolation.exit_cleanly_on_signals()
    try:
        options = parse_arguments(list(sys.argv[1:] if argv is None else argv))
        if argv is None and options.emit == "mlir" and options.passes == ["mosaic-verify"]:
            _skip_dialect_classes()
        return _run(options, isolated=argv is None)
    except UsageError as error:
        return _complain(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain when it flushes standard output on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _skip_dialect_classes() -> None:
    """The bindings load a dialect's op classes on meeting its first op. No rule uses them."""
    _mlir.globals.dialect_search_modules = []


def _run(options: argparse.Namespace, *, isolated: bool) -> int:
    outputs = Outputs(options.inputs, options.output, options.emit)
    process = functools.partial(process_file, options=options)
    outcomes: Generator[Outcome | isolation.Crash, None, None] = (
        isolation.isolated_map(process, options.inputs)
        if isolated
        else (process(path) for path in options.inputs)
    )
    reported: list[Diagnostic] = []
    status, is_text, color = 0, options.output_format == "text", wants_color(sys.stderr)
    with contextlib.closing(outcomes):
        for path, outcome in zip(options.inputs, outcomes, strict=True):
            name = files.display_name(path)
            if isinstance(outcome, isolation.Crash):
                crash = unforeseen(f"the compiler crashed ({outcome.cause})", name)
                outcome = Outcome(diagnostics=[crash])
            if len(options.inputs) > 1:
                outcome.diagnostics = [_naming_input(d, name) for d in outcome.diagnostics]
            for diagnostic in outcome.diagnostics if is_text else ():
                print(diagnostic.render(color=color, sources={name: outcome.text}), file=sys.stderr)
            reported += outcome.diagnostics
            try:
                if outcome.wrong_call:
                    raise outcome.wrong_call
                outputs.write(path, outcome.output, failed=has_errors(outcome.diagnostics))
            except UsageError as error:
                status = _complain(error)
                reported.append(Diagnostic(RULE, "error", str(error), name))
    # Standard error would not do for what a program reads: JAX and MLIR log there.
    if not is_text and (document := format_diagnostics(reported, options.output_format)):
        files.write_output("-", f"{document}\n".encode())
    return status or int(has_errors(reported))


def _complain(error: UsageError) -> int:
    print(f"mosaic-opt: error: {printable(str(error))}", file=sys.stderr)
    return 2


def _naming_input(diagnostic: Diagnostic, name: str) -> Diagnostic:
    """A Python line does not tell apart the files that were captured from it."""
    if diagnostic.file in (name, None):
        return dataclasses.replace(diagnostic, file=name)
    return dataclasses.replace(diagnostic, notes=(*diagnostic.notes, Note("in this input", name)))
