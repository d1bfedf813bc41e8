"""Runs rewrites over the violations that they fix, and accepts the result only if it verifies."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Diagnostic, has_errors
from mosaic_passes.driver.aftermath import Account, as_written
from mosaic_passes.driver.catalog import SLOW_REWRITE
from mosaic_passes.driver.state import Declines, PassState
from mosaic_passes.driver.verify import diagnose, verify
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.rewrite import Declined, Rewrite
from mosaic_passes.rewrites.copies import edges
from mosaic_passes.rewrites.order import ALL, IN_ORDER
from mosaic_passes.rules import Violation, find_violations
from mosaic_passes.rules.layout.layout_inference import NO_LAYOUTS
from mosaic_passes.rules.rule import Finding


def legalize(module: ir.Operation, state: PassState) -> None:
    """The `mosaic-legalize` pass."""
    account = _rewrite_until_done(module, state, IN_ORDER)
    after = _verified(module, state, account.declines)
    if not has_errors(after):
        # No rule knows an op that one rewrite has left for another.
        left = ((v, reason) for v, reason in account.declined if v.finding.is_refused)
        after += (d for each in left for d in diagnose(*each, state, is_refused=True))
    found = as_written(account, after, state) if has_errors(after) else account.remarks + after
    _conclude(module, account, found, state)


def run_rewrite(name: str, module: ir.Operation, state: PassState) -> None:
    """The pass that runs one rewrite alone. Faults that it has no part in are left to others."""
    account = _rewrite_until_done(module, state, [r for r in ALL if r.name == name])
    declined = [d for v, reason in account.declined for d in diagnose(v, reason, state)]
    after = _verified(module, state, {}) if account.remarks else []
    # That one is only a rewrite's request to `mosaic-pin-layouts`.
    caused = account.errors_caused([d for d in after if d.message != NO_LAYOUTS], state)
    _conclude(module, account, state.rules.apply([*(caused or account.remarks), *declined]), state)


def _conclude(
    module: ir.Operation, account: Account, found: list[Diagnostic], state: PassState
) -> None:
    """With an error, the clone from before the rewrites takes the place of their work.

    They work on the module itself, since JAX holds values of it that it lowers afterwards.
    """
    state.report(found)
    if account.original and has_errors(found):
        [rewritten], [written] = module.regions[0], account.original.regions[0]
        written.append_to(module.regions[0])
        rewritten.append_to(account.original.regions[0])


def _verified(module: ir.Operation, state: PassState, declines: Declines) -> list[Diagnostic]:
    verify(module, apart := dataclasses.replace(state, diagnostics=[]), declines)
    return apart.diagnostics


def _rewrite_until_done(
    module: ir.Operation, state: PassState, rewrites: Sequence[Rewrite]
) -> Account:
    rewrites = [r for r in (*rewrites, edges.AFTER_OTHERS) if r.rule.name not in state.rules.off]
    rules = list(dict.fromkeys(rewrite.rule for rewrite in rewrites))
    account = Account()
    while True:
        account.declined, changed = [], False
        # Their other violations may be of ops that are gone, and wait for the next round.
        outdated = set()
        for violation, peers in _with_peers(find_violations(module, rules)):
            suited = [r for r in rewrites if r.rule is violation.rule]
            if violation.kernel in outdated or (changed and suited[0].is_last):
                continue
            account.original = account.original or module.clone(ip=False).operation
            try:
                used = _rewrite(suited, violation, peers, state, account)
            except Declined as reason:
                account.declined.append((violation, str(reason)))
                continue
            changed |= used is not None
            if used and used.erases_others:
                outdated.add(violation.kernel)
        if not changed and account.mended and account.original:
            changed = edges.mark_changed_copies(module, account.original)
        if not changed:
            return account


def _with_peers(violations: list[Violation]) -> Iterator[tuple[Violation, list[ir.Operation]]]:
    """Each with the later ops of its kernel that break the same rule."""
    for _, run in itertools.groupby(violations, lambda v: (v.kernel, v.rule)):
        alike = list(run)
        ops = [each.op for each in alike]
        yield from ((each, ops[number:]) for number, each in enumerate(alike, 1))


def _rewrite(
    rewrites: Sequence[Rewrite],
    violation: Violation,
    peers: list[ir.Operation],
    state: PassState,
    account: Account,
) -> Rewrite | None:
    """Applies the first of `rewrites` that does not decline, and returns it."""
    op, kernel, reasons = violation.op, violation.kernel, list[Declined]()
    if not (finding := violation.rule.check(op, kernel)):
        return None  # Fixed along with an earlier op.
    where, kernel.auto_barriers = position(op), state.auto_barriers
    # Now, while its buffers are as they were.
    fault = violation.rule.diagnose(finding, where)
    for rewrite in rewrites:
        if (rewrite, kernel.root) in account.spent:
            reasons = reasons or [Declined(str(rewrite.outlived_because))]
            continue
        try:
            outcome = rewrite.run(op, kernel, peers)
        except Declined as reason:
            reasons.append(reason)
            continue
        if rewrite.outlived_because:
            account.spent.append((rewrite, kernel.root))
        if not rewrite.is_in_place:
            kernel.refresh()
        account.mended.append((rewrite.rule, fault))
        for place, each in ((where, outcome), *outcome.others) if outcome.description else ():
            account.remarks.append(Diagnostic(rewrite.rule.name, "remark", str(each), *place))
            if each.slow:
                slow = Finding(each.slow.message, help=each.slow.help)
                account.remarks += state.rules.apply([SLOW_REWRITE.diagnose(slow, place)])
        return rewrite
    raise reasons[-1]
