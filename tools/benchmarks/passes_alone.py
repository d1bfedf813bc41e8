"""Prints the ops of a file, and the seconds and the bytes that loading it and a pass take."""

import pathlib
import re
import sys
import time

from mosaic_passes import load, run_pipeline
from mosaic_passes.analysis.ops import walk


def _memory(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    [kibibytes] = re.findall(rf"{field}:\s*(\d+) kB", status)
    return 1024 * int(kibibytes)


def main(warm_up: str, path: str, pass_name: str) -> None:
    """`warm_up` is a like file, which takes the imports out of the measure."""
    run_pipeline(load(pathlib.Path(warm_up).read_bytes()), [pass_name])
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _memory("VmRSS"), time.process_time()
    source = pathlib.Path(path).read_bytes()
    diagnostics = run_pipeline(load(source), [pass_name])
    seconds, growth = time.process_time() - start, _memory("VmHWM") - before
    errors = [str(found) for found in diagnostics if found.severity == "error"]
    if errors and pass_name == "mosaic-legalize":
        sys.exit(errors[0])
    print(len(walk(load(source).operation)), seconds, growth)


if __name__ == "__main__":
    main(*sys.argv[1:])
