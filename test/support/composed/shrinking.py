"""Shrinks a kernel, by having Hypothesis lower the choices that drew it."""

import functools
import random
import time

import hypothesis
from hypothesis.internal.conjecture.engine import ConjectureRunner

from support.composed.choices import Replayed, Seeded
from support.composed.drawing import draw


def shrink(seed, still_fails, seconds):
    """The simplest kernel found in that time for which `still_fails`, as the seed's does."""
    choices = Seeded(seed)
    smallest = draw(choices)
    script = {key: index for key, index in choices.made.items() if index}
    deadline = time.monotonic() + seconds

    @functools.cache
    def is_interesting(kernel):
        return kernel == smallest or (time.monotonic() < deadline and still_fails(kernel))

    def kernel_of(indices):
        return draw(Replayed(dict(zip(script, indices, strict=True))))

    def test(data):
        if is_interesting(kernel_of([data.draw_integer(0, index) for index in script.values()])):
            data.mark_interesting("still fails")

    # Hypothesis has no public way to start shrinking from a given example.
    settings = hypothesis.settings(database=None, deadline=None, max_examples=10**6)
    runner = ConjectureRunner(test, settings=settings, random=random.Random(0), ignore_limits=True)
    start = runner.cached_test_function(tuple(script.values()))
    shrunk = runner.shrink(start, lambda data: data.status == start.status)
    return kernel_of(shrunk.choices)
