"""What the property tests share."""

import re

import hypothesis
from hypothesis import strategies as st

_TOKEN = re.compile(r"\s+|\w+|.", re.DOTALL)


def seeded(examples):
    """The same examples in every run, however slow the machine is."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )


@st.composite
def mutations(draw, text):
    """`text`, with a few runs of its tokens dropped or replaced, and perhaps cut off."""
    tokens = _TOKEN.findall(text)
    # Hypothesis's own integers favour the ends of a range.
    rng = draw(st.randoms(use_true_random=True))
    odd = st.sampled_from(["0", "-1", "9" * 30, "9" * 5000, '"', "\\", "\\FF", "²", "\n"])
    for _ in range(draw(st.integers(1, 3))):
        start = rng.randrange(len(tokens))
        new = draw(st.just("") | st.just(rng.choice(tokens)) | odd | st.text(max_size=3))
        tokens[start : start + rng.choice([0, 1, 1, 1, 2, 5])] = [new]
    return "".join(tokens[: rng.randrange(len(tokens))] if rng.random() < 0.1 else tokens)
