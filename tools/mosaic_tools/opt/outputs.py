"""Where the output of each input goes."""

import os
import pathlib
import sys
from collections.abc import Sequence

from mosaic_passes.core.diagnostics import printable
from mosaic_tools.common import files
from mosaic_tools.opt.options import UsageError

SEPARATOR = b"// -----\n"

# Any other kind's suffix is its name.
_SUFFIXES = {
    "lowered": "lowered.mlir",
    "resources": "resources.txt",
    "resources-json": "resources.json",
}


class Outputs:
    """A stream for all inputs, a file for a single one, or a folder with a file for each."""

    def __init__(self, inputs: Sequence[str], output: str | None, kind: str) -> None:
        self._output = output
        self._is_shared = len(inputs) > 1
        self._in_folder: dict[str, str] = {}
        self._separator = b""
        if output is None:
            return
        if output != "-" and (os.path.isdir(output) or output.endswith(os.sep)):
            self._in_folder = _files_in(output, inputs, _SUFFIXES.get(kind, kind))
        elif self._is_shared and output != os.devnull and (output != "-" or kind == "cubin"):
            raise UsageError("several inputs need a folder for their outputs, as in -o out/")
        elif kind == "cubin" and output == "-" and sys.stdout.isatty():
            raise UsageError("a cubin is binary; name a file with -o")

    def write(self, source: str, data: bytes, *, failed: bool) -> None:
        """As with mlir-opt, the parts that passed are printed even so. A file stays as it was."""
        if self._output is None or (failed and self._output != "-"):
            return
        if self._output == "-" and self._is_shared and data:
            name = printable(files.display_name(source)).replace("\n", r"\n")
            data = self._separator + f"// {name}\n".encode() + data
            self._separator = SEPARATOR
        path = self._in_folder.get(source, self._output)
        try:
            if self._in_folder:
                os.makedirs(self._output, exist_ok=True)
            files.write_output(path, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _files_in(folder: str, inputs: Sequence[str], suffix: str) -> dict[str, str]:
    """The output file of each input. None takes the place of an input, or of another output."""
    taken = {os.path.realpath(source): f"the input {source}" for source in inputs}
    paths = {}
    for source in inputs:
        stem = "stdin" if source == "-" else pathlib.Path(source).stem
        paths[source] = path = os.path.join(folder, f"{stem}.{suffix}")
        if other := taken.get(real := os.path.realpath(path)):
            raise UsageError(f"the output of {source}, {path}, would overwrite {other}")
        taken[real] = f"that of {source}"
    return paths
