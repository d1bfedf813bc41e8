"""A program that was written against one release of mosaic-opt works with every later one."""

import pathlib
import re

import pytest

from support import interface

HERE = pathlib.Path(__file__).parent
# Lines are added to this file, and never changed or removed.
RELEASED = set((HERE / "public-interface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def present():
    return set(interface.facts())


def test_all_that_was_released_is_still_there(present):
    assert sorted(RELEASED - present) == []


def test_what_is_new_is_pinned_too(present):
    new = "\n".join(sorted(present - RELEASED))
    assert not new, f"add these lines to test/public-interface.txt:\n{new}"


def test_every_name_in_the_manual_is_pinned():
    page = (HERE.parent / "docs" / "python.md").read_text()
    for package, name in re.findall(r"\b(mosaic_opt|modules)\.(\w+)", page):
        assert f"name {package.replace('modules', 'mosaic_opt.modules')}.{name}" in RELEASED
    for member in re.findall(r"`\.(\w+)", page):
        assert member in {"mlir", "ptx"} or any(f.endswith(f".{member}") for f in RELEASED)


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, d=0, *, c=2: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
    ],
)
def test_the_facts_tell_an_addition_from_a_break(changed, is_compatible):
    before = set(interface.call_facts("f", lambda a, b=1, *, c=2: 0))
    assert (before <= set(interface.call_facts("f", changed))) == is_compatible
