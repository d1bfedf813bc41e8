"""Reads the reasons to decline from the source of the rewrites."""

import ast
import pathlib
import re

from mosaic_passes import rewrites

# Stands for each part of a reason that varies.
HOLE = "..."
# A reason is passed to one of these, assigned to one, or returned by one. A subclass of
# `Declined` words its own.
_CARRIER = re.compile(
    r"Declined|block|keep_in_order|_refusal|why|misplacement|_?obstacle(_in_place)?"
)


def reasons_in_source():
    found = set()
    for path in pathlib.Path(rewrites.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            found.update(text for each in _carried(node) for text in _sentences(each))
    return found


def _carried(node):
    match node:
        case ast.Call(func=name, args=values):
            pass
        case ast.Assign(targets=[name], value=value):
            values = [value]
        case ast.FunctionDef(name=name) if _CARRIER.fullmatch(name):
            return [each for each in ast.walk(node) if isinstance(each, ast.Return)]
        case ast.ClassDef(bases=[ast.Name(id="Declined")]):
            return [each for each in ast.walk(node) if isinstance(each, ast.Call)]
        case _:
            return []
    return values if any(map(_CARRIER.fullmatch, re.findall(r"\w+", ast.unparse(name)))) else []


def _sentences(node):
    match node:
        case ast.Constant(value=str(text)) if " " in text:
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else HOLE for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _sentences(child)
