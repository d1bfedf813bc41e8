"""Runs rewrites over the violations that they fix."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.ops import position
from mosaic_passes.diagnostics import Diagnostic
from mosaic_passes.rewrites.order import IN_ORDER
from mosaic_passes.rewrites.rewrite import Declined, Rewrite
from mosaic_passes.rules import Violation, find_violations
from mosaic_passes.state import Declines, PassState
from mosaic_passes.verify import diagnose, verify


def legalize(module: ir.Operation, state: PassState) -> None:
    """The `mosaic-legalize` pass."""
    declined = _rewrite_until_done(module, state, IN_ORDER)
    declines: Declines = {(v.rule.name, v.op): reason for v, reason in declined}
    verify(module, state, declines)


def run_rewrite(name: str, module: ir.Operation, state: PassState) -> None:
    """The pass that runs one rewrite alone."""
    for v, reason in _rewrite_until_done(module, state, [r for r in IN_ORDER if r.name == name]):
        state.diagnostics += state.rules.apply(diagnose(v, reason, state))


def _rewrite_until_done(
    module: ir.Operation, state: PassState, rewrites: Sequence[Rewrite]
) -> list[tuple[Violation, str]]:
    """Returns the violations that are left, each with the reason."""
    rewrites = [rewrite for rewrite in rewrites if rewrite.rule.name not in state.rules.off]
    rules = list(dict.fromkeys(rewrite.rule for rewrite in rewrites))
    while True:
        declined, changed = [], False
        # Their other violations may be of ops that are gone, and wait for the next round.
        outdated = set()
        for violation in find_violations(module, rules):
            if violation.kernel in outdated:
                continue
            try:
                used = _rewrite([r for r in rewrites if r.rule is violation.rule], violation, state)
            except Declined as reason:
                declined.append((violation, str(reason)))
                continue
            changed |= used is not None
            if used and used.erases_others:
                outdated.add(violation.kernel)
        if not changed:
            return declined


def _rewrite(rewrites: Sequence[Rewrite], violation: Violation, state: PassState) -> Rewrite | None:
    """Applies the first of `rewrites` that does not decline, and returns it."""
    op, kernel, reasons = violation.op, violation.kernel, []
    if not violation.rule.check(op, kernel):
        return None  # Fixed along with an earlier op.
    where = position(op)
    for rewrite in rewrites:
        try:
            with op.location:
                outcome = rewrite.apply(op, kernel, state)
        except Declined as reason:
            reasons.append(reason)
            continue
        if not rewrite.is_in_place:
            kernel.refresh()
        for place, each in ((where, outcome), *outcome.others):
            state.diagnostics.append(Diagnostic(rewrite.rule.name, "remark", str(each), *place))
        return rewrite
    raise reasons[-1]
