"""Each function and message that an explanation looks for is there in the installed JAX."""

import ast
import functools
import importlib
import importlib.util
import pathlib

import pytest

from mosaic_opt.jax_internals import failures
from mosaic_opt.jax_internals.releases import clues
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS

for topic in failures.TOPICS:
    importlib.import_module(f"{failures.__name__}.{topic}")
EXPECTED = [clue for clue in clues.DECLARED if clue.is_expected]


@functools.cache
def tree_of(path):
    return ast.parse(pathlib.Path(path).read_text())


def function_names(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name
            yield from function_names(child, f"{prefix}{child.name}.<locals>.")
        else:
            inner = f"{child.name}." if isinstance(child, ast.ClassDef) else ""
            yield from function_names(child, prefix + inner)


def messages_in(node):
    """What an exception can say, with 16 for each value. Docstrings and comments do not count."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else "16" for p in parts)
        case ast.Assert(test=test):
            yield ast.unparse(test)
        case ast.ClassDef(name=name):
            yield f"{name}("  # As its instances are printed.
    for child in ast.iter_child_nodes(node):
        yield from messages_in(child)


@functools.cache
def messages():
    folders = (pathlib.Path(importlib.util.find_spec(p).origin).parent for p in (MOSAIC, PALLAS))
    files = (path for folder in folders for path in folder.glob("*.py"))
    return {text for path in files for text in messages_in(tree_of(path))}


def is_in_jax(clue):
    if isinstance(clue, clues.Words):
        return any(map(clue.found_in, messages()))
    module, _, name = clue.text.partition(":")
    return name in function_names(tree_of(importlib.util.find_spec(module).origin))


def test_jax_has_every_clue():
    assert len(EXPECTED) > 50
    assert [clue.text for clue in EXPECTED if not is_in_jax(clue)] == []


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (clues.Function, f"{MOSAIC}.core:_launched"),
        (clues.Function, f"{MOSAIC}.launch_context:async_copy"),
        (clues.Words, "Sparse MMA unsupported for M="),
    ],
)
def test_a_renamed_clue_is_missed(kind, text, monkeypatch):
    monkeypatch.setattr(clues, "DECLARED", [])
    assert not is_in_jax(kind(text))
