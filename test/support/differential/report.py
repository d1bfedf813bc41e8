"""The figures of a run, and the kernels that deserve a look."""

import collections
import textwrap

from support.differential.compare import CATCH_ALL_RULES
from support.differential.truth import FAILING, UNDECIDED, VALID

REQUIRED_NAMED_SHARE = 0.97
_MESSAGE_WIDTH = 400


def named_share(outcomes):
    failing = [o for o in outcomes if o.truth.status == FAILING]
    return sum(o.named for o in failing) / len(failing) if failing else 1.0


def passes(outcomes):
    disagrees = any(o.false_alarm or o.missed for o in outcomes)
    return not disagrees and named_share(outcomes) >= REQUIRED_NAMED_SHARE


def complaints(outcome):
    found = {
        "FALSE ALARM": outcome.false_alarm,
        "MISSED": outcome.missed,
        "UNEXPLAINED": outcome.caught and not outcome.named,
        "CATCH-ALL": outcome.catch_all,
        "UNDECIDED": outcome.truth.status == UNDECIDED,
        "CASCADE": len(outcome.errors) > 1,
        "MISPLACED": outcome.misplaced,
    }
    return [name for name, applies in found.items() if applies]


def describe(outcome):
    config, truth = outcome.config, outcome.truth
    heading = ", ".join(complaints(outcome)) or "agreed"
    lines = [f"{heading}: {config!r}  # {config.mistake or 'sound'}"]
    lines.append(f"    toolchain: {_brief(truth.message) or 'compiles'}")
    for error in outcome.errors:
        where = f"{error.file.rpartition('/')[2]}:{error.line}" if error.file else "no line"
        lines.append(f"    check: [{error.rule}] {where}: {_brief(error.message)}")
    return "\n".join(lines)


def summary(outcomes):
    def count(condition):
        return sum(bool(condition(o)) for o in outcomes)

    statuses = collections.Counter(o.truth.status for o in outcomes)
    rows = [
        ("kernels", len(outcomes)),
        ("  valid", statuses[VALID]),
        ("  failing", statuses[FAILING]),
        ("  undecided by the toolchain", statuses[UNDECIDED]),
        ("valid, but faulting or losing a sign", count(lambda o: o.goes_wrong)),
        ("false alarms", count(lambda o: o.false_alarm)),
        ("failing kernels that check passes", count(lambda o: o.missed)),
        (f"failures with named rules ({named_share(outcomes):.1%})", count(lambda o: o.named)),
        (f"  of which {' or '.join(sorted(CATCH_ALL_RULES))}", count(lambda o: o.catch_all)),
        ("  of which without lowering the IR", count(lambda o: o.named and not o.lowered)),
        ("failures with several errors", count(lambda o: o.caught and len(o.errors) > 1)),
        ("kernels with an error outside their source", count(lambda o: o.misplaced)),
    ]
    rules = collections.Counter(rule for o in outcomes if o.caught for rule in sorted(o.rules))
    lines = [f"{label:48}{number:6}" for label, number in rows]
    lines += ["", f"{'family':24}{'valid':>10}{'failing':>10}{'named':>10}"]
    for family in sorted({type(o.config).__name__ for o in outcomes}):
        own = [o for o in outcomes if type(o.config).__name__ == family]
        valid, failing = (sum(o.truth.status == s for o in own) for s in (VALID, FAILING))
        lines.append(f"{family:24}{valid:10}{failing:10}{sum(o.named for o in own):10}")
    late = collections.Counter(rule for o in outcomes if o.caught and o.lowered for rule in o.rules)
    lines += ["", f"{'rule':28}{'failures':>10}{'after lowering':>16}"]
    lines += [f"{rule:28}{number:10}{late[rule]:16}" for rule, number in rules.most_common()]
    return "\n".join(lines)


def _brief(message):
    return textwrap.shorten(message, _MESSAGE_WIDTH, placeholder=" ...")
