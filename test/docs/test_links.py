import functools
import itertools
import re
import urllib.parse

import pytest

from support.manual import PAGES, name_of, tokens


@functools.cache
def anchors(page):
    """Those that GitHub gives the page's headings, and those that it states in HTML."""
    pairs = itertools.pairwise(tokens(page))
    titles = (title.content for opening, title in pairs if opening.type == "heading_open")
    slugs = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
    return slugs | set(re.findall(r'<a id="([^"]+)"', page.read_text(encoding="utf-8")))


def links(page):
    """Each relative link and image, as its file and its anchor."""
    for token in (child for parent in tokens(page) for child in parent.children or ()):
        if target := token.attrGet("href") or token.attrGet("src"):
            url = urllib.parse.urlsplit(target)
            if not url.scheme:
                yield (page.parent / url.path).resolve() if url.path else page, url.fragment


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in links(page) if path != page}
    assert set(PAGES[1:]) - linked == set()
