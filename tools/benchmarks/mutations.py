"""Removes each wait, fence and arrival from JAX's pipelined matmuls, and counts what is caught.

A mutant is caught by a finding that the whole kernel lacks, or by a fault. Each survivor is held
against the reasons in support.mutation_survivors. Exits with 1 if one fits none of them, or if only
a wrong result shows a mutant.
"""

import argparse
import sys
from collections import Counter

from support import mutations
from support.mutation_survivors import reading_of

_WRONG, _UNEXPLAINED = "only a wrong result", "unexplained"
_NEVER_RUN, _REDUNDANT = "never executed", "redundant"
_OUTCOMES = (
    mutations.FINDING,
    mutations.FAULT,
    _WRONG,
    _NEVER_RUN,
    _REDUNDANT,
    _UNEXPLAINED,
)


def judge(recording: mutations.Recording, mutant: mutations.Mutant) -> tuple[str, str]:
    """The outcome, and for a survivor the reason."""
    verdict = recording.without(mutant)
    if verdict.is_caught:
        return verdict.outcome, ""
    if verdict.outcome == mutations.WRONG_RESULT:
        return _WRONG, ""
    if not recording.executes(mutant):
        return _NEVER_RUN, ""
    if reading := reading_of(recording.ptx, mutant):
        return _REDUNDANT, reading.reason
    return _UNEXPLAINED, ""


def print_table(counts: Counter[tuple[str, str]]) -> None:
    print("| Removed | Mutants |", " | ".join(map(str.capitalize, _OUTCOMES)), "|")
    print("|---" * (len(_OUTCOMES) + 2) + "|")
    rows = {kind: [counts[kind, outcome] for outcome in _OUTCOMES] for kind in mutations.KINDS}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for kind, row in rows.items():
        print(f"| {kind} | {sum(row)} |", " | ".join(map(str, row)), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", action="append", choices=mutations.KERNELS, help="default: all")
    parser.add_argument(
        "--twins",
        action="store_true",
        help="also count the redundant ones that are caught once their twins are removed too",
    )
    options = parser.parse_args()

    counts: Counter[tuple[str, str]] = Counter()
    reasons: Counter[str] = Counter()
    for name in options.kernel or mutations.KERNELS:
        recording, redundant = mutations.record(name), []
        for mutant in recording.mutants:
            outcome, reason = judge(recording, mutant)
            counts[mutant.kind, outcome] += 1
            if reason:
                reasons[f"{outcome}: {reason}"] += 1
            if outcome == _REDUNDANT:
                redundant.append(mutant)
            elif outcome in (_WRONG, _UNEXPLAINED):
                print(f"{name}, PTX line {mutant.ptx_line}, {mutant.kind}: {outcome}", flush=True)
        if options.twins:
            needed = len(recording.needed_without_twins(redundant))
            print(
                f"{name}: {needed} of {len(redundant)} redundant ones are caught with their twins"
            )
    print_table(counts)
    for reason, count in sorted(reasons.items()):
        print(f"{count:4} {reason}")
    return int(any(outcome in (_WRONG, _UNEXPLAINED) for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
