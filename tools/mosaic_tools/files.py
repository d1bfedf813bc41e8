"""Reads the input, and writes the output without losing what was there."""

import os
import pathlib
import shutil
import sys


def display_name(path: str) -> str:
    """MLIR's locations hold UTF-8 only, and a path may be any bytes."""
    return "<stdin>" if path == "-" else os.fsencode(path).decode(errors="backslashreplace")


def read_input(path: str) -> bytes:
    return sys.stdin.buffer.read() if path == "-" else pathlib.Path(path).read_bytes()


def write_output(path: str, data: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/null, or a pipe.
        pathlib.Path(path).write_bytes(data)
        return
    destination = pathlib.Path(path).resolve()
    partial = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        if destination.exists():
            shutil.copymode(destination, partial)
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
