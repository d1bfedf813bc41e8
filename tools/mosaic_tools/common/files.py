"""Reads the input, and writes the output without losing what was there."""

import os
import pathlib
import shutil
import sys

from mosaic_passes.reading.input_limits import MAX_BYTES


def display_name(path: str) -> str:
    """MLIR's locations hold UTF-8 only, and a path may be any bytes."""
    return "<stdin>" if path == "-" else os.fsencode(path).decode(errors="backslashreplace")


def read_input(path: str) -> bytes:
    """Stops just past the limit of size, as a pipe or a device may never end."""
    if path == "-":
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    with open(path, "rb") as file:
        return file.read(MAX_BYTES + 1)


def write_output(path: str, data: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/null, or a pipe.
        pathlib.Path(path).write_bytes(data)
        return
    destination = pathlib.Path(path).resolve()
    partial = destination.with_name(f".mosaic-opt-{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(data)
        if destination.exists():
            shutil.copymode(destination, partial)
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
