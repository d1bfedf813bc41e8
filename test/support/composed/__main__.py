"""Composes kernels from seeds, legalizes and simulates them, and compares them with NumPy."""

import argparse
import os
import sys

from tqdm import tqdm

from support.composed import children, worker
from support.composed.drawing import kernel_for
from support.composed.verdicts import FAILED, summary


def _survey(seeds, jobs):
    seed_of = {f"{kernel_for(seed)!r}  # seed {seed}": seed for seed in seeds}
    answers, verdicts = children.ask_all(worker.COMMAND, seed_of, jobs, worker.TIME_LIMIT), {}
    for text, answer in tqdm(answers, total=len(seeds), unit="kernel", disable=None):
        verdict = verdicts[seed_of[text]] = worker.verdict_from(answer)
        if verdict.outcome == FAILED:
            tqdm.write(f"seed {seed_of[text]}: {verdict.reason}")
            sys.stdout.flush()
    print(f"\n{summary(verdicts)}")
    return any(verdict.outcome == FAILED for verdict in verdicts.values())


def _judge_in(child, kernel):
    try:
        return worker.verdict_from(child.ask(repr(kernel), worker.TIME_LIMIT))
    except children.ChildLost as lost:
        return worker.verdict_from(lost)


def _show(child, kernel):
    verdict = _judge_in(child, kernel)
    print(kernel, f"{verdict.outcome} {verdict.reason}".strip(), verdict.details, sep="\n\n")
    return verdict.outcome == FAILED


def _shrink(child, seed, seconds):
    from support.composed.shrinking import shrink  # Only this needs Hypothesis.

    failure = _judge_in(child, kernel_for(seed))
    if failure.outcome != FAILED:
        print(f"Seed {seed} does not fail: {failure.outcome} {failure.reason}")
        return False
    with tqdm(desc="shrinking", unit="kernel", disable=None) as progress:

        def fails_alike(kernel):
            progress.update()
            verdict = _judge_in(child, kernel)
            return (verdict.outcome, verdict.reason) == (FAILED, failure.reason)

        smallest = shrink(seed, fails_alike, seconds)
    return _show(child, smallest)


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, not {text}")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python3 tools/dev.py generate", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=_positive, default=200)
    parser.add_argument("--jobs", type=_positive, default=len(os.sched_getaffinity(0)))
    one = parser.add_mutually_exclusive_group().add_argument
    one("--show", type=int, metavar="SEED", help="run one kernel, and print it with its verdict")
    one("--kernel", metavar="REPR", help="the same for a printed kernel, which is Python code")
    one("--shrink", type=int, metavar="SEED", help="find a small kernel that fails as this does")
    parser.add_argument("--shrink-seconds", type=_positive, default=180)
    options = parser.parse_args(argv)
    child = children.Child(worker.COMMAND)
    try:
        if options.shrink is not None:
            return int(_shrink(child, options.shrink, options.shrink_seconds))
        if options.show is not None:
            return int(_show(child, kernel_for(options.show)))
        if options.kernel:
            return int(_show(child, worker.parse(options.kernel)))
    finally:
        child.stop()
    return int(_survey(range(options.first_seed, options.first_seed + options.count), options.jobs))


if __name__ == "__main__":
    sys.exit(main())
