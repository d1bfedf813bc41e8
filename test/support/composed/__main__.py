"""Composes kernels from seeds, legalizes and simulates them, and compares them with NumPy."""

import argparse
import itertools
import os
import sys

from tqdm import tqdm

from support.composed import children, judging, worker
from support.composed.drawing import kernel_for
from support.composed.verdicts import FAILED, REFUSED, summary


class _Workers:
    def __init__(self, time_limit):
        self._command = [*worker.COMMAND, str(time_limit)]
        self._patience = worker.TIME_LIMIT + time_limit
        self._child = children.Child(self._command)

    def judge(self, kernel):
        try:
            return worker.verdict_from(self._child.ask(repr(kernel), self._patience))
        except children.ChildLost as lost:
            return worker.verdict_from(lost)

    def ask_all(self, texts, jobs):
        return children.ask_all(self._command, texts, jobs, self._patience)

    def stop(self):
        self._child.stop()


def _survey(workers, seeds, jobs):
    seed_of = {f"{kernel_for(seed)!r}  # seed {seed}": seed for seed in seeds}
    answers, verdicts = workers.ask_all(seed_of, jobs), {}
    for text, answer in tqdm(answers, total=len(seeds), unit="kernel", disable=None):
        verdict = verdicts[seed_of[text]] = worker.verdict_from(answer)
        if verdict.outcome == FAILED or (verdict.outcome == REFUSED and not verdict.is_inevitable):
            tqdm.write(f"seed {seed_of[text]}: {verdict.reason}")
            sys.stdout.flush()
    print(f"\n{summary(verdicts)}")
    return any(verdict.outcome == FAILED for verdict in verdicts.values())


def _show(workers, kernel):
    verdict = workers.judge(kernel)
    print(kernel, f"{verdict.outcome} {verdict.reason}".strip(), verdict.details, sep="\n\n")
    return verdict.outcome == FAILED


def _shrink(workers, seed, seconds):
    from support.composed.shrinking import shrink  # Only this needs Hypothesis.

    failure = workers.judge(kernel_for(seed))
    if failure.outcome != FAILED:
        print(f"Seed {seed} does not fail: {failure.outcome} {failure.reason}")
        return False
    with tqdm(desc="shrinking", unit="kernel", disable=None) as progress:

        def fails_alike(kernel):
            progress.update()
            verdict = workers.judge(kernel)
            return (verdict.outcome, verdict.reason) == (FAILED, failure.reason)

        smallest = shrink(seed, fails_alike, seconds)
    return _show(workers, smallest)


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, not {text}")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python3 tools/dev.py generate", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=_positive, default=200)
    parser.add_argument("--jobs", type=_positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--ported",
        action="store_true",
        help="only kernels that are written for another target, or with a product of jnp",
    )
    parser.add_argument(
        "--time-limit",
        type=_positive,
        default=judging.TIME_LIMIT,
        metavar="SECONDS",
        help="for layout inference in each kernel (default: %(default)s)",
    )
    one = parser.add_mutually_exclusive_group().add_argument
    one("--show", type=int, metavar="SEED", help="run one kernel, and print it with its verdict")
    one("--kernel", metavar="REPR", help="the same for a printed kernel, which is Python code")
    one("--shrink", type=int, metavar="SEED", help="find a small kernel that fails as this does")
    parser.add_argument("--shrink-seconds", type=_positive, default=180)
    options = parser.parse_args(argv)
    workers = _Workers(options.time_limit)
    try:
        if options.shrink is not None:
            return int(_shrink(workers, options.shrink, options.shrink_seconds))
        if options.show is not None:
            return int(_show(workers, kernel_for(options.show)))
        if options.kernel:
            return int(_show(workers, worker.parse(options.kernel)))
    finally:
        workers.stop()
    seeds = itertools.count(options.first_seed)
    if options.ported:
        seeds = (seed for seed in seeds if kernel_for(seed).is_ported)
    return int(_survey(workers, list(itertools.islice(seeds, options.count)), options.jobs))


if __name__ == "__main__":
    sys.exit(main())
