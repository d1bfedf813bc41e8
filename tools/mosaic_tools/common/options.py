"""The options that the commands and the pytest plugin share. Declaring them imports no jaxlib."""

import argparse
import functools
import math
import os
from collections.abc import Callable
from typing import Any

ZEROS_NOTICE = "kernels are compiled but not run, and their outputs are zeros"


def _seconds(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds, or 0 for no limit, but got '{text}'")
    return number


def _steps(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"expected a count, or 0 for no limit, but got '{text}'")
    return int(text)


def _workers(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a count of at least 1, but got '{text}'")
    return int(text)


def _add(add: Callable[..., object], prefix: str, name: str, help_: str, **details: Any) -> None:
    """The results have one name under any prefix, and that cannot clash with pytest's."""
    dest = details.pop("dest", name.replace("-", "_"))
    add(f"--{prefix}{name}", dest=f"mosaic_{dest}", help=help_, **details)


def declare_rules(add_argument: Callable[..., object], prefix: str = "") -> None:
    add = functools.partial(_add, add_argument, prefix)
    add_level = functools.partial(add, dest="levels", action="append", metavar="RULE")
    off = "turn a rule off, along with its rewrite; may be repeated"
    raised = "raise a rule's warnings to errors; may be repeated"
    add_level("disable-rule", off, type=lambda rule: (rule, "off"))
    add_level("error-rule", raised, type=lambda rule: (rule, "error"))
    add("warnings-as-errors", "raise all warnings about kernels to errors", action="store_true")
    add("time-limit", "for layout inference; 0 for none", type=_seconds, metavar="SECONDS")


def declare_gpu(add_argument: Callable[..., object], prefix: str, arch_help: str) -> None:
    add = functools.partial(_add, add_argument, prefix)
    add("arch", arch_help, metavar="ARCH")
    add("legalize", "rewrite the kernels that JAX cannot lower", action="store_true")
    add("check-only", "compile the kernels without running them", action="store_true")
    add("dump", "save each kernel's .mlir and .ptx in this folder", metavar="DIR")
    declare_rules(add_argument, prefix)
    add("step-limit", "after which a kernel is endless; 0 for none", type=_steps, metavar="STEPS")
    add("no-checks", "do not look for races and bad memory accesses", action="store_true")
    add("no-lockstep", "run the warps of a warpgroup one at a time", action="store_true")
    add("exact-mma", "round products as the tensor cores do; slower", action="store_true")
    add("workers", "processes for a long kernel; by default, the cores", type=_workers, metavar="N")
    add("profile", "print counts of the kernels' work for each Python line", action="store_true")


def any_given(options: argparse.Namespace) -> bool:
    parser = argparse.ArgumentParser()
    declare_gpu(parser.add_argument, "", "")
    defaults = vars(parser.parse_args([]))
    return any(getattr(options, name) is not default for name, default in defaults.items())


def rule_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments `rules` and `time_limit`. Raises `ValueError` for a wrong call."""
    from mosaic_passes.driver.catalog import CATALOG
    from mosaic_passes.driver.rule_settings import RuleSettings

    raised = CATALOG if options.mosaic_warnings_as_errors else ()
    rules: dict[str, Any] = dict.fromkeys(raised, "error") | dict(options.mosaic_levels or ())
    RuleSettings.of(rules)
    return {"rules": rules} | _limit("time_limit", options.mosaic_time_limit)


def gpu_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The settings of `GpuOnImport`. Raises `ValueError` for a wrong call."""
    if options.mosaic_profile and options.mosaic_check_only:
        raise ValueError("a profile needs the kernels to run, so it cannot go with check-only")
    # jaxlib reads this as it loads, here before JAX has had its chance to set it.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    from mosaic_passes.hardware.targets import DEFAULT_ARCH, target_named

    arch, dump = options.mosaic_arch, options.mosaic_dump
    return {
        **rule_settings(options),
        **_limit("step_limit", options.mosaic_step_limit),
        "arch": target_named(DEFAULT_ARCH if arch is None else arch).name,
        "legalize": options.mosaic_legalize,
        "check_only": options.mosaic_check_only,
        "checks": not options.mosaic_no_checks,
        "lockstep": not options.mosaic_no_lockstep,
        "exact_mma": options.mosaic_exact_mma,
        "workers": options.mosaic_workers,
        "profile": options.mosaic_profile,
        "dump": None if dump is None else _writable_folder(dump),
    }


def _limit(name: str, given: float | None) -> dict[str, float | None]:
    return {} if given is None else {name: given or None}


def _writable_folder(path: str) -> str:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"cannot save kernels in '{path}': {reason}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(f"cannot save kernels in '{path}': it is not writable")
    return os.path.abspath(path)
