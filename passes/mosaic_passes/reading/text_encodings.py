"""From the bytes of a file, as an editor or a shell has saved it, to text."""

import json
import re

from mosaic_passes.reading.input_limits import STRING_OR_COMMENT, BadInput

_UNDECODED = re.compile("[\ud800-\udfff]")
_HIGH_ESCAPE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_ESCAPES = re.compile(rf"((?:{_HIGH_ESCAPE.pattern})+)|\\.")
_LINE_NUMBER = re.compile(r"\s*:\s*\d")
_NOT_TEXT = "the file is neither MLIR bytecode nor UTF-8 or UTF-16 text"


def to_text(data: bytes) -> str:
    # MLIR would read a file that a crash has filled with zeros as an empty module.
    zeros = BadInput(f"{_NOT_TEXT}: it holds zero bytes")
    encoding = json.detect_encoding(data)
    try:
        text = normalized(data.decode(encoding, "surrogateescape"))
    except UnicodeDecodeError as error:
        damage = f"the {encoding.upper()} text is damaged: {error.reason} at byte {error.start}"
        raise BadInput(damage) if any(data[:4]) else zeros from None
    if "\0" in text:
        raise zeros
    return _without_stray_bytes(text) if _UNDECODED.search(text) else text


def normalized(text: str) -> str:
    """Without what Windows adds: carriage returns, a leading mark and a final Ctrl-Z."""
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")


def with_readable_locations(text: str) -> str:
    """A path may be any bytes, but the bindings abort on a location that is not UTF-8."""

    def readable_bytes(escapes: re.Match[str]) -> str:
        if not escapes[1]:
            return escapes[0]
        decoded = bytes.fromhex(escapes[1].replace("\\", "")).decode(errors="replace")
        return decoded if "\ufffd" in decoded else escapes[0]

    def readable(string: re.Match[str]) -> str:
        is_path = _LINE_NUMBER.match(text, string.end())
        is_location = is_path or text.endswith("loc(", 0, string.start())
        return _ESCAPES.sub(readable_bytes, string[0]) if is_location else string[0]

    return STRING_OR_COMMENT.sub(readable, text) if _HIGH_ESCAPE.search(text) else text


def _without_stray_bytes(text: str) -> str:
    """A comment means nothing. In a string, a guess at the code page could change the kernel."""
    code = STRING_OR_COMMENT.sub(lambda part: "" if part[0].startswith("//") else part[0], text)
    if stray := _UNDECODED.search(code):
        line = code.count("\n", 0, stray.start()) + 1
        raise BadInput(f"{_NOT_TEXT}: line {line} holds the byte {ord(stray[0]) & 0xFF:#x}")
    return _UNDECODED.sub("\ufffd", text)
