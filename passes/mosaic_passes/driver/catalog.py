"""Every name that a diagnostic can carry: the rules, and the failures that no rule explains."""

import inspect

from mosaic_passes.reading import loader
from mosaic_passes.rules import RULES, at_run_time
from mosaic_passes.rules.rule import Rule

LOWERING_FAILED = Rule(
    "lowering-failed",
    doc="""Tracing, JAX's lowering, LLVM or ptxas failed, and no rule explains it.

    The message is the failing tool's own. A fault whose rule is turned off ends here too, or as
    `invalid-op`.
    """,
)
INVALID_OP = Rule(
    "invalid-op",
    doc="""The dialect's C++ verifier rejects an op, and no rule explains it.

    The message is the verifier's own. Each op is asked in turn, so one run reports all of them.
    """,
)
INVALID_INPUT = Rule(
    loader.RULE,
    doc="""The file is no well-formed module, or lacks what lowering needs.

    Lowering needs a target, one `gpu.launch` that JAX has built, and the record that
    `mosaic_opt.capture` stores in the module.
    """,
)
PASS_FAILED = Rule(
    "pass-failed",
    doc="A native pass failed, or the command met a fault that nothing explains, such as a crash.",
)
VERIFY_DIAGNOSTICS = Rule(
    "verify-diagnostics",
    doc="Under `--verify-diagnostics`, an `expected-*` comment is malformed or was not met.",
)
SPILL_BUDGET = Rule(
    "spill-budget",
    help="keep fewer values live, with smaller tiles or a loop over their parts",
    doc="""ptxas spills more registers to memory than `--max-spill-bytes` allows.

    The limit holds for the bytes that a thread stores and for those that it loads, each as ptxas
    counts them. Without the flag, spills are no error; `--emit=resources` shows them.
    """,
)
NOT_ASSEMBLED = Rule(
    "not-assembled",
    severity="warning",
    help="install the cuda13 or the cuda12 extra",
    doc="""`check` stopped before LLVM, because the CUDA extra is missing.

    The kernels were verified and lowered, but a fault that only LLVM or ptxas finds goes
    unnoticed. Raise this to an error where `ok` has to mean that the kernels compile.
    """,
)
NOT_CHECKED = Rule(
    "not-checked",
    doc="""`sweep` got no verdict for a configuration.

    The process that checked it crashed or exited, or it ran past `timeout`, or the configuration
    could not be sent to that process. The other rows are not affected.
    """,
)
NO_KERNEL = Rule(
    "no-kernel",
    severity="warning",
    doc="""`check` found no Mosaic GPU kernel in the function.

    The function may have chosen another implementation for the target or for these shapes. Raise
    this to an error in a test that must not pass without a kernel.
    """,
)
SLOW_REWRITE = Rule(
    "slow-rewrite",
    severity="warning",
    help="write the shape that the remark on this line names",
    doc="""A rewrite has made the kernel legal in a way that is slow.

    It takes a slow way inside a loop, such as a copy by threads or a trip through SMEM. Or ptxas
    reports that the rewritten kernel spills registers, or waits for each `wgmma` before it starts
    the next; those two are known only where ptxas runs. The result is right. The help gives the
    edit to the source that avoids the cost.
    """,
)

BUILT_IN = (
    LOWERING_FAILED,
    INVALID_OP,
    INVALID_INPUT,
    PASS_FAILED,
    VERIFY_DIAGNOSTICS,
    SPILL_BUDGET,
    NOT_ASSEMBLED,
    NOT_CHECKED,
    NO_KERNEL,
    SLOW_REWRITE,
    *at_run_time.FAULTS,
)
CATALOG = {
    rule.name: rule
    for rule in (*sorted((*RULES, *at_run_time.CHECKS), key=lambda rule: rule.name), *BUILT_IN)
}


def rule_named(name: str) -> Rule:
    if name not in CATALOG:
        import difflib  # Verifying should not pay for it.

        [nearest] = difflib.get_close_matches(str(name).lower(), CATALOG, n=1, cutoff=0)
        raise ValueError(
            f"unknown rule {name!r}; the nearest is {nearest!r}, "
            "and mosaic-opt --list-rules shows all"
        )
    return CATALOG[name]


def can_be_turned_off(rule: Rule) -> bool:
    """The built-in errors are what is left of a failure once its rule is off."""
    return rule not in BUILT_IN or rule.severity != "error"


def description(rule: Rule) -> str:
    """The rule's documentation, in Markdown."""
    return inspect.cleandoc(rule.doc or "").strip() or rule.help or rule.name


def summary(rule: Rule) -> str:
    return " ".join(description(rule).partition("\n\n")[0].split())
