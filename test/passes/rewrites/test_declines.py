"""Each reason to decline has a kernel that shows it, a way out, and a row in the manual."""

import re

import pytest

from mosaic_passes import load, run_pipeline
from mosaic_passes.rewrites.fit.values import boundary
from support.declined import MISTAKES
from support.declined.reasons import HOLE, reasons_in_source
from support.manual import ROOT

PAGE = ROOT / "docs" / "declines.md"
# No kernel gets this far today.
GUARDS = (
    # Only block-scaled MMAs take 4-bit operands from SMEM, and their K is never padded.
    "end inside a byte",
    # If the rule and the planner ever disagreed on a swizzle, the pass would not end.
    "no change of transforms",
    # It only ends an attempt to spare a legal MMA, and the first attempt's reason is reported.
    "a part of ... would need padding",
)


def pattern(words):
    return ".+".join(map(re.escape, words.split(HOLE)))


def legalized(mistake, wrong):
    kernel = mistake.build(wrong)
    if mistake.passes is None:
        return kernel.check(legalize=True).diagnostics
    text = kernel if isinstance(kernel, str) else kernel.capture()
    return run_pipeline(load(text), mistake.passes, offer_rewrites=False)


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.build.__name__)
def test_a_mistake_is_declined_and_its_way_out_is_rewritten(mistake, monkeypatch):
    assert {d.severity for d in legalized(mistake, wrong=False)} == {"remark"}
    if mistake.is_lifted:
        monkeypatch.setattr(boundary, "admits", lambda op: False)
    errors = [d.message for d in legalized(mistake, wrong=True) if d.severity == "error"]
    assert re.search(f"; cannot .*{pattern(mistake.words)}", "\n".join(errors))


def test_each_reason_in_the_source_has_a_mistake():
    reasons, untested = reasons_in_source(), reasons_in_source()
    for words in (*(mistake.words for mistake in MISTAKES), *GUARDS):
        meant = {reason for reason in reasons if words in reason}
        assert len(meant) == 1, words
        untested -= meant
    assert untested == set()


def test_the_page_lists_the_reasons_in_the_source_and_no_others():
    text = PAGE.read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([^`]+)` \| [^|]+\. \| [^|]+\. \|$", text, re.MULTILINE)
    reasons = reasons_in_source()
    listed = {(why, row) for why in reasons for row in rows if re.fullmatch(pattern(why), row)}
    assert reasons - {why for why, _ in listed} == set()
    assert set(rows) - {row for _, row in listed} == set()
