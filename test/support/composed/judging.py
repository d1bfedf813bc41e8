"""Simulates one kernel, and says how it ended."""

import dataclasses
import re
import traceback

import numpy as np

import mosaic_opt
from mosaic_passes.rules import at_run_time
from support.composed.building import case_of, earned_warnings
from support.composed.verdicts import AS_WRITTEN, FAILED, LEGALIZED, REFUSED, Verdict

# The seconds that layout inference may search.
TIME_LIMIT = 2
_AT_RUN_TIME = {rule.name for rule in (*at_run_time.FAULTS, *at_run_time.CHECKS)}
# These say that something went wrong, and not what the author should change.
_UNEXPLAINED = {"lowering-failed", "invalid-op", "pass-failed"}
_INEVITABLE = {"smem-budget", "tmem-budget", "register-budget"}
_INEVITABLE_DECLINE = re.compile(
    r"needs? .* (bytes|columns).* more than|the hardware has none for these types"
)
# For a Lane kernel, it stands in a note.
_DECLINE = re.compile(r"; (cannot [^:\n]+: .*?)( \[[a-z0-9-]+\])?$", re.MULTILINE)


def judge_kernel(kernel, time_limit=TIME_LIMIT):
    verdict = judge(case_of(kernel), time_limit, earned_warnings(kernel))
    if verdict.outcome == REFUSED and kernel.is_ported and not kernel.is_portable:
        return dataclasses.replace(verdict, is_inevitable=True)
    return verdict


def judge(case, time_limit=TIME_LIMIT, earned=()):
    """`earned` names the simulator's warnings that the kernel deserves as written."""
    (inputs, expected), diagnostics = case.example(np.random.default_rng(0)), []
    options = {"legalize": True, "time_limit": time_limit, "on_diagnostic": diagnostics.append}
    try:
        actual = case.simulate(*inputs, **options)
    except mosaic_opt.KernelError as error:
        return verdict_on_error(error)
    except mosaic_opt.ToolchainError:
        raise
    except Exception as error:
        reason = f"crash: {type(error).__name__}: {_without_numbers(str(error))}"
        return Verdict(FAILED, reason, traceback.format_exc())
    remarks = [d for d in diagnostics if d.severity == "remark"]
    outcome, details = LEGALIZED if remarks else AS_WRITTEN, "\n".join(map(str, diagnostics))
    if difference := difference_between(actual, expected):
        return Verdict(FAILED, f"wrong number, {outcome}", f"{difference}\n{details}")
    for diagnostic in diagnostics:
        if diagnostic.rule in _AT_RUN_TIME and diagnostic.rule not in earned:
            return Verdict(FAILED, f"{diagnostic.rule}: a warning, {outcome}", details)
    is_slow = any(diagnostic.rule == "slow-rewrite" for diagnostic in diagnostics)
    return Verdict(outcome, "", details, is_slow)


def verdict_on_error(error):
    errors = [d for d in error.diagnostics if d.severity == "error"]
    for diagnostic in errors:
        if diagnostic.rule in _AT_RUN_TIME | _UNEXPLAINED:
            reason = f"{diagnostic.rule}: {_without_numbers(diagnostic.message)}"
            return Verdict(FAILED, reason, str(error))
    refusals = [_refusal(diagnostic, str(error)) for diagnostic in errors]
    return max(refusals, key=lambda verdict: (verdict.is_inevitable, ":" in verdict.reason))


def _refusal(diagnostic, details):
    reason, is_inevitable = diagnostic.rule, diagnostic.rule in _INEVITABLE
    if declined := _DECLINE.search(str(diagnostic)):
        reason += f": {_without_numbers(declined[1])}"
    # What stopped a later rewrite stands in a note.
    texts = (diagnostic.message, *(note.message for note in diagnostic.notes))
    is_inevitable |= any(map(_INEVITABLE_DECLINE.search, texts))
    return Verdict(REFUSED, reason, details, is_inevitable=is_inevitable)


def difference_between(actual, expected):
    """Empty if they are equal."""
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    wrong = np.argwhere((actual != expected) & ~(np.isnan(actual) & np.isnan(expected)))
    if not len(wrong):
        return ""
    first = tuple(map(int, wrong[0]))
    return (
        f"{len(wrong)} of {expected.size} elements differ; "
        f"at {first}, {actual[first]} should be {expected[first]}"
    )


def _without_numbers(message):
    """The first line, so worded that one cause reads the same in every kernel."""
    line = re.sub(r"\b(b?f|[su]?i)\d+(E\dM\d\w*)?\b", "T", message.partition("\n")[0])
    line = re.sub(r"\b0x[0-9a-f]+|(?<![A-Za-z_\d])-?\d+(x\d+)*", "#", line)
    return re.sub(r"#(, #)+", "#", line)[:160]
