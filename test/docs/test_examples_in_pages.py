"""The manual's examples run, and print what it shows. `support.manual` says how to write one."""

import sys

import pytest

from support.manual import PAGES, ROOT, Reader, blocks, file_name, name_of, tokens

TUTORIAL = ROOT / "docs" / "tutorial.md"
# These start in an empty folder. The others go on with the tutorial's files.
FOR_NEWCOMERS = (ROOT / "README.md", TUTORIAL, ROOT / "docs" / "glossary.md")
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "pycon", "console")]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield Reader()
    for saved in tmp_path.glob("*.py"):
        sys.modules.pop(saved.stem, None)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_the_examples_print_what_the_page_shows(page, reader):
    if page not in FOR_NEWCOMERS:
        reader.follow(TUTORIAL, ("python", "diff"))
    reader.follow(page)


@pytest.mark.parametrize("page", FOR_NEWCOMERS, ids=name_of)
def test_a_newcomer_sees_no_python_that_is_not_run(page):
    assert page in WITH_EXAMPLES
    assert all(map(file_name, blocks(page, "python")))
    # `sh` is for installing and for the test suite itself, and `text` for pictures.
    languages = {token.info for token in tokens(page) if token.type == "fence"}
    assert languages <= {"python", "diff", "pycon", "console", "sh", "text"}


@pytest.mark.parametrize(
    "block",
    [
        "pycon\n>>> 1 + 1\n3",
        "pycon\n>>> import sys; print('unshown', file=sys.stderr)",
        "pycon\n1 + 1",
        "console\n$ echo 2\n3",
        "console\n$ echo unshown >&2",
        "console\n$ false",
    ],
)
def test_a_wrong_example_is_noticed(block, reader, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md"):
        reader.follow(page)
