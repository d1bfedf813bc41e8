"""Turns MLIR bytecode into text. Another process does so, as a damaged file can crash MLIR."""

import os
import sys

from mosaic_passes.reading.input_limits import BadInput

MAGIC = b"ML\xefR"
# The reader's exit status when it has printed a reason in place of the text.
REFUSED = 3


def to_text(data: bytes) -> str:
    import subprocess  # Text does without it, and so starts sooner.

    run = subprocess.run(
        [sys.executable, "-P", "-m", "mosaic_passes.reading.bytecode_reader"],
        input=data,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        check=False,
    )
    text = run.stdout.decode(errors="replace")
    if run.returncode == 0:
        return text
    reason = text if run.returncode == REFUSED else "MLIR's reader failed on it"
    raise BadInput(f"cannot read the bytecode, which may be cut off or damaged: {reason}")
