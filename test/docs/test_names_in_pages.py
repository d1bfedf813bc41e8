"""What the pages say of the source is still there."""

import re

import pytest

from support.manual import PAGES, ROOT, name_of, tokens


def test_the_capture_format_lists_every_attribute():
    sources = (p for folder in ("passes", "python", "tools") for p in (ROOT / folder).rglob("*.py"))
    constant = re.compile(r'^[A-Z][A-Z0-9_]* = "(mosaic_opt\.\w+)"$', re.MULTILINE)
    attributes = {name for path in sources for name in constant.findall(path.read_text())}
    page = (ROOT / "docs" / "capture-format.md").read_text(encoding="utf-8")
    assert attributes == set(re.findall(r"`(mosaic_opt\.\w+)`", page))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_path_in_the_checkout_exists(page):
    spans = (child for parent in tokens(page) for child in parent.children or ())
    code = (span.content for span in spans if span.type == "code_inline")
    paths = (c for c in code if re.fullmatch(r"(passes|python|tools|test|examples)/[a-zI_./-]*", c))
    assert [path for path in paths if not (ROOT / path).exists()] == []
