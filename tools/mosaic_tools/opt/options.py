"""The arguments of `mosaic-opt`, with mlir-opt's habits."""

import argparse
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from mosaic_passes import PASSES, TARGETS, new_context
from mosaic_passes.driver.catalog import CATALOG, rule_named
from mosaic_passes.driver.formats import FORMATS
from mosaic_passes.driver.pipeline import check_passes, parse_pipeline
from mosaic_passes.driver.rule_settings import RuleSettings
from mosaic_tools.common.gpu_options import at_level, seconds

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

_COMPILED_KINDS = ("ptx", "cubin", "resources", "resources-json")
_LONG_FLAG = re.compile(r"--?([a-z][\w-]+)(?:=(.*))?", re.DOTALL)


class UsageError(Exception):
    """A wrong call, as opposed to a fault in the input."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Slow to import.

        print(f"mosaic-opt {version('mosaic-opt')} (jaxlib {version('jaxlib')})")
        parser.exit()


class _CMakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "cmake"))
        parser.exit()


class _ListPasses(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        ours = {name: pass_.description for name, pass_ in PASSES.items()}
        for name, description in (ours | NATIVE_PASSES).items():
            print(f"--{name:<28}{description}")
        parser.exit()


# The reference imports the rewrites, which verifying alone should not pay for.
class _ListRules(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from mosaic_tools import reference

        print(reference.listing(), flush=True)
        parser.exit()


class _Explain(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, *_: Any, **__: Any
    ) -> None:
        from mosaic_tools import reference

        try:
            rule = rule_named(values)
        except ValueError as error:
            parser.error(str(error))
        print(reference.explanation(rule), flush=True)
        parser.exit()


def _byte_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, from 0 up")
    return int(text)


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
    add("--arch", choices=TARGETS, help="the target; by default the module's own")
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
    for flag, level, help_ in (
        ("--disable-rule", "off", "turn a rule off, along with its rewrite"),
        ("--error-rule", "error", "raise a rule's warnings to errors"),
    ):
        add(
            flag,
            dest="levels",
            action="append",
            default=[],
            type=functools.partial(at_level, level),
            metavar="RULE",
            help=f"{help_}; may be repeated",
        )
    add("--time-limit", type=seconds, metavar="SECONDS", help="for layout inference; 0 for none")
    for flag, help_ in {
        "--warnings-as-errors": "raise all warnings to errors",
        "--split-input-file": "treat the parts between '// -----' lines separately",
        "--verify-diagnostics": "match the diagnostics against expected-* comments",
        "--mlir-print-ir-after-all": "print the IR after each pass",
        "--mlir-print-op-generic": "print ops in their generic form",
        "--mlir-print-debuginfo": "print locations",
        "--mlir-timing": "print the time that each pass took",
    }.items():
        add(flag, action="store_true", help=help_)
    add("--list-passes", action=_ListPasses, nargs=0, help="list the passes")
    add("--list-rules", action=_ListRules, nargs=0, help="list the rules")
    add("--explain", action=_Explain, metavar="RULE", help="describe a rule")
    add("--cmake-dir", action=_CMakeDir, nargs=0, help="print the CMake package's folder")
    add("--version", action=_Version, nargs=0, help="print the version")
    return parser


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with `passes` and `rules` filled in. Exits with status 2 on a wrong call."""
    parser = _parser()
    known = set(re.findall(r"--[\w-]+", parser.format_help().partition("options:")[2]))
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
    options.rules = dict.fromkeys(CATALOG if options.warnings_as_errors else (), "error")
    options.rules.update(options.levels)
    try:
        RuleSettings.of(options.rules)
        options.passes = list(flags.values()) or parse_pipeline(options.pass_pipeline or "")
        if set(options.passes) - set(PASSES):  # A context takes time to make.
            check_passes(options.passes, new_context())
    except ValueError as error:
        parser.error(str(error))
    options.auto_barriers = options.auto_barriers and options.auto_barriers == "on"
    return options
