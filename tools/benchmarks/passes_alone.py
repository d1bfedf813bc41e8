"""Loads a small and a large file, and runs a pass on each.

Prints Python's peak of bytes for the two, and then their seconds in each round.
"""

import pathlib
import statistics
import sys
import time
import tracemalloc

from mosaic_passes import load, run_pipeline


def seconds(source: bytes, pass_name: str) -> float:
    start = time.process_time()
    diagnostics = run_pipeline(load(source), [pass_name])
    errors = [str(found) for found in diagnostics if found.severity == "error"]
    if errors and pass_name == "mosaic-legalize":
        sys.exit(errors[0])
    return time.process_time() - start


def peak_bytes(source: bytes, pass_name: str) -> int:
    tracemalloc.start()
    seconds(source, pass_name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(small_path: str, large_path: str, pass_name: str, rounds: str) -> None:
    small, large = (pathlib.Path(path).read_bytes() for path in (small_path, large_path))
    seconds(small, pass_name)  # The first has imports to do.
    print(peak_bytes(large, pass_name), peak_bytes(small, pass_name))
    for _ in range(int(rounds)):
        before = [seconds(small, pass_name) for _ in range(3)]
        between = seconds(large, pass_name)
        print(between, statistics.mean(before + [seconds(small, pass_name) for _ in range(3)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
