"""A child process that judges the kernels whose reprs it is sent."""

import dataclasses
import sys

from support.composed import children, memory_steps, spec, steps
from support.composed.building import case_of
from support.composed.judging import judge
from support.composed.verdicts import FAILED, Verdict

COMMAND = (sys.executable, "-m", "support.composed.worker")
# The seconds after which a kernel counts as hung.
TIME_LIMIT = 120


def parse(text):
    """The kernel whose repr `text` is."""
    return eval(text, vars(spec) | vars(steps) | vars(memory_steps))


def verdict_from(answer):
    if isinstance(answer, children.ChildLost):
        return Verdict(FAILED, *answer.args)
    return Verdict(**answer)


if __name__ == "__main__":
    children.serve(lambda text: dataclasses.asdict(judge(case_of(parse(text)))))
