"""Runs rewrites over the violations that they fix."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.ops import position
from mosaic_passes.diagnostics import Diagnostic
from mosaic_passes.rewrites import pad_m, pad_transfers, reswizzle
from mosaic_passes.rewrites.rewrite import Declined, Rewrite
from mosaic_passes.rules import Violation, find_violations
from mosaic_passes.state import Declines, PassState
from mosaic_passes.verify import verify

# Padding M frees the swizzle from the limits of M=64, and an exact transfer fixes its
# destination's swizzle for good: hence this order.
REWRITES = {
    rewrite.name: rewrite for rewrite in (pad_m.REWRITE, reswizzle.REWRITE, pad_transfers.REWRITE)
}


def legalize(module: ir.Operation, state: PassState) -> None:
    """The `mosaic-legalize` pass."""
    declined = _rewrite_until_done(module, state, list(REWRITES.values()))
    declines: Declines = {(v.rule.name, v.op): reason for v, reason in declined}
    verify(module, state, declines)


def run_rewrite(name: str, module: ir.Operation, state: PassState) -> None:
    """The pass that runs one rewrite alone."""
    for v, reason in _rewrite_until_done(module, state, [REWRITES[name]]):
        state.diagnostics += state.rules.apply([v.rule.diagnose(v.finding, position(v.op), reason)])


def _rewrite_until_done(
    module: ir.Operation, state: PassState, rewrites: Sequence[Rewrite]
) -> list[tuple[Violation, str]]:
    """Returns the violations that are left, each with the reason."""
    rewrites = [rewrite for rewrite in rewrites if rewrite.rule.name not in state.rules.off]
    by_rule = {rewrite.rule.name: rewrite for rewrite in rewrites}
    while True:
        declined, changed = [], False
        for violation in find_violations(module, [rewrite.rule for rewrite in rewrites]):
            try:
                changed |= _rewrite(by_rule[violation.rule.name], violation, state)
            except Declined as reason:
                declined.append((violation, str(reason)))
        if not changed:
            return declined


def _rewrite(rewrite: Rewrite, violation: Violation, state: PassState) -> bool:
    op, kernel = violation.op, violation.kernel
    if not rewrite.rule.check(op, kernel):
        return False  # Fixed along with an earlier op.
    where = position(op)
    with op.location:
        outcome = rewrite.apply(op, kernel, state)
    kernel.refresh()
    state.diagnostics.append(Diagnostic(rewrite.rule.name, "remark", str(outcome), *where))
    return True
