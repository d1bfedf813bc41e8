"""From the bytes of a file, as an editor or a shell has saved it, to text."""

import codecs
import re

from mosaic_passes.reading.input_limits import STRING_OR_COMMENT, BadInput

# UTF-32's little-endian mark begins with UTF-16's.
_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# MLIR text begins with ASCII, so the zero bytes tell the encoding of a file without a mark.
_UNMARKED = {
    re.compile(rb"(?:[\t-~]\0){2}"): "utf-16-le",
    re.compile(rb"(?:\0[\t-~]){2}"): "utf-16-be",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_HIGH_ESCAPE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_ESCAPES = re.compile(rf"((?:{_HIGH_ESCAPE.pattern})+)|\\.")
_LINE_NUMBER = re.compile(r"\s*:\s*\d")
_NOT_TEXT = "the file is neither MLIR bytecode nor UTF-8 or UTF-16 text"


def to_text(data: bytes) -> str:
    encodings = [name for mark, name in _MARKED.items() if data.startswith(mark)]
    encodings += [name for start, name in _UNMARKED.items() if start.match(data)]
    try:
        text = data.decode(encodings[0] if encodings else "utf-8")
    except UnicodeDecodeError as error:
        if encodings:
            reason = f"{error.reason} at byte {error.start}"
            raise BadInput(f"the {encodings[0].upper()} text is damaged: {reason}") from None
        text = _with_comments_in_any_encoding(normalized(data.decode(errors="surrogateescape")))
    # MLIR would read a file that a crash has filled with zeros as an empty module.
    if "\0" in text:
        raise BadInput(f"{_NOT_TEXT}: it holds zero bytes")
    return normalized(text)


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


def _with_comments_in_any_encoding(text: str) -> str:
    """A comment means nothing. In a string, a guess at the code page could change the kernel."""

    def readable(match: re.Match[str]) -> str:
        return _UNDECODED.sub("\ufffd", match[0]) if match[0].startswith("//") else match[0]

    text = STRING_OR_COMMENT.sub(readable, text)
    if match := _UNDECODED.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise BadInput(f"{_NOT_TEXT}: line {line} holds the byte {ord(match[0]) & 0xFF:#x}")
    return text
