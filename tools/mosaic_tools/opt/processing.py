"""What `mosaic-opt` does with one input."""

import argparse
import dataclasses
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes import PASSES, Diagnostic, DiagnosticError, load, run_pipeline
from mosaic_passes.core.diagnostics import describe_exception, has_errors, printable
from mosaic_passes.core.releases import INSTALLED, UnsupportedRelease, is_tested
from mosaic_passes.core.source_lines import known_as
from mosaic_passes.driver.catalog import CATALOG, PASS_FAILED
from mosaic_passes.driver.rule_settings import RuleSettings
from mosaic_passes.reading.loader import decode
from mosaic_passes.rules.layout import layout_inference
from mosaic_tools.common import files
from mosaic_tools.opt import input_checks
from mosaic_tools.opt.options import UsageError
from mosaic_tools.opt.outputs import SEPARATOR

if TYPE_CHECKING:
    from mosaic_opt import CompiledKernel

_SPLIT_MARKER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_LEGALIZE, _PIN_LAYOUTS = "mosaic-legalize", "mosaic-pin-layouts"
_VERIFYING_PASSES = ("mosaic-verify", _LEGALIZE)


@dataclasses.dataclass
class Outcome:
    """Of one input."""

    output: bytes = b""
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    # For excerpts, if a diagnostic points into it.
    text: str = ""
    wrong_call: UsageError | None = None


def process_file(path: str, options: argparse.Namespace) -> Outcome:
    name = files.display_name(path)
    try:
        source = decode(files.read_input(path), name)
    except OSError as error:
        return Outcome(wrong_call=UsageError(f"cannot read {name}: {error.strerror}"))
    except DiagnosticError as error:
        return Outcome(diagnostics=list(error.diagnostics))

    text = source if isinstance(source, str) else ""
    outputs: list[bytes] = []
    reported: list[Diagnostic] = []
    for chunk in _chunks(text) if options.split_input_file and text else [source]:
        try:
            with known_as(name, text):
                output, diagnostics = _process(chunk, name, options)
        except UsageError as error:
            return Outcome(b"", reported, text, error)
        if options.verify_diagnostics:
            from mosaic_tools.opt import expectations

            comments = chunk if isinstance(chunk, str) else ""
            diagnostics = expectations.mismatches(comments, name, diagnostics)
        reported += diagnostics
        outputs.append(output)
    return Outcome(SEPARATOR.join(outputs), reported, text if reported else "")


def unforeseen(message: str, name: str) -> Diagnostic:
    help_ = "the file may hold a malformed op; if it is as JAX wrote it, this is a bug to report"
    return Diagnostic(PASS_FAILED.name, "error", message, name, help=help_)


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

    passes, diagnostics, start = list(options.passes), [], time.monotonic()
    if options.emit != "mlir" and not (passes and passes[-1] in _VERIFYING_PASSES):
        passes.append("mosaic-verify")
    try:
        module = load(source, name)
        if not options.split_input_file:
            input_checks.require_content(module, name)
        if ours := next(filter(PASSES.__contains__, options.passes), None):
            input_checks.require_unlowered(module, name, ours)
        diagnostics = run_pipeline(
            module,
            passes,
            arch=options.arch,
            auto_barriers=options.auto_barriers,
            rules=options.settings["rules"],
            configure=configure,
            # The lowering then has the first word, and the rules explain its failure.
            jax_limits=None if options.emit == "mlir" or is_tested(INSTALLED) else "off",
        )
        output = b"" if has_errors(diagnostics) else _emit(module, options, diagnostics)
        return (b"" if has_errors(diagnostics) else output), diagnostics
    except DiagnosticError as error:
        if _layouts_may_mend(error.diagnostics, passes):
            again = vars(options) | {"passes": [*passes, _PIN_LAYOUTS, _LEGALIZE]}
            again["settings"] = _with_time_left(options.settings, time.monotonic() - start)
            output, found = _process(source, name, argparse.Namespace(**again))
            if not has_errors(found):
                return output, found
        return b"", [*diagnostics, *error.diagnostics]
    except UnsupportedRelease as error:
        raise UsageError(str(error)) from None
    except UsageError:
        raise
    except Exception as error:  # One file must not end the report on the others.
        return b"", [*diagnostics, unforeseen(describe_exception(error), name)]


def _layouts_may_mend(errors: Sequence[Diagnostic], passes: list[str]) -> bool:
    """Only JAX's lowering can tell `mosaic-legalize` that a kernel has no layouts."""
    fixes = {rule.fix for error in errors if (rule := CATALOG.get(error.rule))}
    return _LEGALIZE in passes and _PIN_LAYOUTS not in passes and layout_inference.FIX in fixes


def _with_time_left(settings: dict[str, Any], spent: float) -> dict[str, Any]:
    """Both tries share the limit, but the second is always worth a few seconds."""
    from mosaic_opt.jax_internals.inference import LEAST_SECONDS
    from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT

    limit = settings.get("time_limit", DEFAULT_TIME_LIMIT)
    return settings | {"time_limit": limit and max(limit - spent, LEAST_SECONDS)}


def _emit(module: ir.Module, options: argparse.Namespace, diagnostics: list[Diagnostic]) -> bytes:
    """Adds to `diagnostics` what ptxas tells of the cost of the rewrites."""
    if options.emit != "mlir":
        # Importing JAX takes longer than all that the passes do.
        from mosaic_opt import ToolchainError, modules
        from mosaic_opt.results.rewrite_costs import cost_warnings

        barriers, settings = options.auto_barriers, options.settings
        try:
            if options.emit != "lowered":
                settings = settings | {"max_spill_bytes": options.max_spill_bytes}
                kernel = modules.to_binary(module, barriers, **settings)
                costs = cost_warnings(diagnostics, kernel.resources)
                diagnostics += RuleSettings.of(settings["rules"]).apply(costs)
                return _compiled_as(options.emit, kernel)
        except ToolchainError as error:
            raise UsageError(error) from None
        modules.lower(module, barriers, **settings)
        module.operation.attributes[input_checks.LOWERED] = ir.UnitAttr.get(module.context)
    return (str(module.operation.get_asm(**_print_options(options))).rstrip("\n") + "\n").encode()


def _compiled_as(kind: str, kernel: "CompiledKernel") -> bytes:
    if kind == "resources":
        name = printable(kernel.name)
        return f"kernel {name}, for {kernel.resources.arch}\n{kernel.resources}\n".encode()
    if kind == "resources-json":
        return f"{kernel.resources.to_json(name=kernel.name)}\n".encode()
    return kernel.cubin if kind == "cubin" else kernel.ptx.encode()


def _print_options(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "enable_debug_info": options.mlir_print_debuginfo,
        "print_generic_op_form": options.mlir_print_op_generic,
    }
