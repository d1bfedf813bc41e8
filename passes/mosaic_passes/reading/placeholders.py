"""Parses `mosaic_gpu` ops without verifying them.

Every MLIR parser entry point verifies, and stops at the first error. So the ops are parsed
under the name of a dialect that does not exist, and then rebuilt under their own.
"""

import re
from typing import cast

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import walk
from mosaic_passes.reading.input_limits import STRING_OR_COMMENT

_DIALECT = "mosaic_gpu."
# As long as the real name, so that columns do not move.
_PLACEHOLDER = "mosaic_raw."
# Other ops' verifiers rely on these ones' regions and traits.
_STRUCTURAL = {
    "alloca_scope",
    "alloca_scope_return",
    "custom_primitive",
    "return",
    "run_scoped",
    "warp_map",
}

_OPERAND_LIST = re.compile(r"\s*\(")
_CUSTOM_MMA = re.compile(r"(?<![\w.#!])mosaic_gpu\.(wgmma|mma)(?=\s+accumulator\b)")
_ATTRIBUTE_NAME = re.compile(r"[{,]\s*(\w+)\s*(?=[=,}])")


def parse_unverified(text: str) -> tuple[ir.Module, list[ir.Operation]]:
    """The module in `text`, and those of its ops that nothing has verified."""
    context = _context()
    text = STRING_OR_COMMENT.sub(_blank_comment, text)
    text = _disguise_custom_mmas(STRING_OR_COMMENT.sub(_disguise_generic_op, text))
    allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
    try:
        module = ir.Module.parse(text)
    finally:
        context.allow_unregistered_dialects = allowed
    names = set(_ATTRIBUTE_NAME.findall(text))
    disguised = [op for op in walk(module.operation) if _is_disguise(op.name)]
    return module, [_restore(op, names) for op in disguised if not op.regions]


def _context() -> ir.Context:
    return cast(ir.Context, ir.Context.current)


def _real_name(name: str) -> str:
    return _DIALECT + name.removeprefix(_PLACEHOLDER)


def _is_disguise(name: str) -> bool:
    return name.startswith(_PLACEHOLDER) and _context().is_registered_operation(_real_name(name))


def _blank_comment(match: re.Match[str]) -> str:
    return " " * len(match[0]) if match[0].startswith("//") else match[0]


def _disguise_generic_op(string: re.Match[str]) -> str:
    name = string[0][1:-1]
    mnemonic = name.removeprefix(_DIALECT)
    is_op = name.startswith(_DIALECT) and _OPERAND_LIST.match(string.string, string.end())
    if is_op and mnemonic not in _STRUCTURAL and _is_disguise(_PLACEHOLDER + mnemonic):
        return f'"{_PLACEHOLDER}{mnemonic}"'
    return string[0]


def _disguise_custom_mmas(text: str) -> str:
    """Respells `mosaic_gpu.wgmma accumulator(%x : T) a(..) b(..) {..} ->` in generic form."""
    # Brackets are matched in a copy whose strings are blank.
    masked = STRING_OR_COMMENT.sub(lambda string: "_" * len(string[0]), text)
    pieces, copied = [], 0
    for match in _CUSTOM_MMA.finditer(masked):
        end, operands = match.end(), []
        for keyword in ("accumulator", "a", "b"):
            if span := _bracketed(masked, end, rf"\s*{keyword}\s*\(", ")"):
                operands.append(text[span[0] + 1 : span[1] - 1].partition(":"))
                end = span[1]
        if len(operands) != 3:
            continue  # MLIR's parser explains the syntax error.
        attributes = ""
        if span := _bracketed(masked, end, r"\s*\{", "}"):
            attributes, end = text[span[0] : span[1]], span[1]
        values, _, types = (", ".join(column) for column in zip(*operands, strict=True))
        generic = f'"{_PLACEHOLDER}{match[1]}"({values}) {attributes} : ({types})'
        lost_lines = text.count("\n", match.start(), end) - generic.count("\n")
        pieces += [text[copied : match.start()], generic, "\n" * lost_lines]
        copied = end
    return "".join(pieces) + text[copied:]


def _bracketed(text: str, start: int, opening: str, closing: str) -> tuple[int, int] | None:
    """The span of the bracket pair that the pattern `opening` opens at `start`."""
    match = re.compile(opening).match(text, start)
    if not match:
        return None
    first, depth = match.end() - 1, 0
    for index in range(first, len(text)):
        depth += (text[index] == text[first]) - (text[index] == closing)
        if depth == 0:
            return first, index + 1
    return None


def _restore(placeholder: ir.Operation, attribute_names: set[str]) -> ir.Operation:
    # An unregistered op's properties can be looked up by name, but not listed.
    found = placeholder.attributes
    op = ir.Operation.create(
        _real_name(placeholder.name),
        results=[result.type for result in placeholder.results],
        operands=list(placeholder.operands),
        attributes={name: found[name] for name in {*found, *attribute_names} if name in found},
        loc=placeholder.location,
        ip=ir.InsertionPoint(placeholder),
    ).operation
    for old, new in zip(placeholder.results, op.results, strict=True):
        old.replace_all_uses_with(new)
    placeholder.erase()
    return op
