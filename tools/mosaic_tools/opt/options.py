"""The arguments of `mosaic-opt`, with mlir-opt's habits."""

import argparse
import functools
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from mosaic_passes import PASSES, TARGETS, new_context
from mosaic_passes.driver.catalog import rule_named
from mosaic_passes.driver.formats import FORMATS
from mosaic_passes.driver.pipeline import check_passes, parse_pipeline
from mosaic_passes.hardware.targets import target_named
from mosaic_tools.common.options import declare_rules, rule_settings

# Any pass that jaxlib has registered works as a flag. These are the ones worth listing.
NATIVE_PASSES = {
    "canonicalize": "Fold and simplify operations",
    "cse": "Eliminate common subexpressions",
    "inline": "Inline function calls",
    "loop-invariant-code-motion": "Hoist invariant operations out of loops",
    "sccp": "Propagate constants",
    "strip-debuginfo": "Remove all locations",
    "symbol-dce": "Remove unused symbols",
}

_CMAKE_DIR = pathlib.Path(__file__).absolute().parents[1] / "cmake"
_COMPILED_KINDS = ("ptx", "cubin", "resources", "resources-json")
_LONG_FLAG = re.compile(r"--?([a-z][\w-]+)(?:=(.*))?", re.DOTALL)


class UsageError(Exception):
    """A wrong call, as opposed to a fault in the input."""


class _Print(argparse.Action):
    """Prints the text that `const` makes of the flag's values, and ends the command."""

    def __call__(self, parser: argparse.ArgumentParser, _: Any, values: Any, *__: Any) -> None:
        try:
            print(self.const(*values), flush=True)
        except ValueError as error:
            parser.error(str(error))
        parser.exit()


def _version() -> str:
    from importlib.metadata import version  # Slow to import.

    return f"mosaic-opt {version('mosaic-opt')} (jaxlib {version('jaxlib')})"


def _passes() -> str:
    ours = {name: pass_.description for name, pass_ in PASSES.items()}
    return "\n".join(f"--{name:<28}{text}" for name, text in (ours | NATIVE_PASSES).items())


def _rules(name: str | None = None) -> str:
    from mosaic_tools import reference  # It imports the rewrites, which verifying does not need.

    return reference.listing() if name is None else reference.explanation(rule_named(name))


def _byte_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, from 0 up")
    return int(text)


def _arch(name: str) -> str:
    try:
        return target_named(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mosaic-opt",
        usage="%(prog)s [FILE ...] [--PASS ...] [options]",
        description="Verify and rewrite Mosaic GPU IR, and compile it without a GPU.",
        epilog="Each pass is a flag of its own; see --list-passes. A flag takes one dash or two.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("inputs", nargs="*", metavar="FILE", help="the inputs; - is standard input")
    add("-o", dest="output", metavar="PATH", help="a file or a folder; - is standard output")
    add("--pass-pipeline", metavar="TEXT", help="such as builtin.module(cse,mosaic-verify)")
    add("--arch", type=_arch, choices=TARGETS, help="the target; by default the module's own")
    add(
        "--emit",
        choices=("mlir", "lowered", *_COMPILED_KINDS),
        default="mlir",
        help="the output's kind",
    )
    add("--max-spill-bytes", type=_byte_count, metavar="N", help="fail if ptxas spills more")
    add("--auto-barriers", choices=("on", "off"), help="for a module that does not record it")
    add(
        "--output-format",
        choices=FORMATS,
        default="text",
        help="of the diagnostics; all but text go to standard output, in place of the IR",
    )
    declare_rules(add)
    for flag, help_ in {
        "--split-input-file": "treat the parts between '// -----' lines separately",
        "--verify-diagnostics": "match the diagnostics against expected-* comments",
        "--mlir-print-ir-after-all": "print the IR after each pass",
        "--mlir-print-op-generic": "print ops in their generic form",
        "--mlir-print-debuginfo": "print locations",
        "--mlir-timing": "print the time that each pass took",
    }.items():
        add(flag, action="store_true", help=help_)
    prints = functools.partial(add, action=_Print, nargs=0)
    prints("--list-passes", const=_passes, help="list the passes")
    prints("--list-rules", const=_rules, help="list the rules")
    prints("--explain", const=_rules, nargs=1, metavar="RULE", help="describe a rule")
    prints("--cmake-dir", const=lambda: _CMAKE_DIR, help="print the CMake package's folder")
    prints("--version", const=_version, help="print the version")
    return parser


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with `passes` and `settings` filled in. Exits with status 2 on a wrong call."""
    parser = _parser()
    known = parser._option_string_actions  # Formatting the help for them takes too long.
    end = argv.index("--") if "--" in argv else len(argv)
    rest: list[str] = []
    flags = {}
    for index, argument in enumerate(argv[:end]):
        match = _LONG_FLAG.fullmatch(argument)
        if not match or argv[index - 1 : index] == ["-o"]:
            rest.append(argument)
        elif f"--{match[1]}" in known:
            rest.append("--" + argument.lstrip("-"))
        else:
            flags[index] = match[1] + (f"{{{match[2]}}}" if match[2] else "")
    options = parser.parse_intermixed_args(rest)
    options.inputs = list(dict.fromkeys([*options.inputs, *argv[end + 1 :]])) or ["-"]

    if flags and options.pass_pipeline is not None:
        parser.error("--pass-pipeline cannot be combined with flags for single passes")
    if options.split_input_file and options.emit == "cubin":
        parser.error("--emit=cubin cannot be combined with --split-input-file")
    if options.max_spill_bytes is not None and options.emit not in _COMPILED_KINDS:
        parser.error(f"--max-spill-bytes needs --emit with one of {', '.join(_COMPILED_KINDS)}")
    if "resources" in options.emit and options.output_format != "text" and not options.output:
        parser.error(
            "--output-format is for diagnostics, and takes standard output; "
            "use -o FILE, or only --emit=resources-json"
        )
    if options.output_format == "text":
        options.output = "-" if options.output is None else options.output
    elif options.output == "-":
        parser.error(f"--output-format={options.output_format} takes standard output; use -o FILE")
    try:
        options.settings = rule_settings(options)
        options.passes = list(flags.values()) or parse_pipeline(options.pass_pipeline or "")
        if set(options.passes) - set(PASSES):  # A context takes time to make.
            check_passes(options.passes, new_context())
    except ValueError as error:
        parser.error(str(error))
    options.auto_barriers = options.auto_barriers and options.auto_barriers == "on"
    return options
