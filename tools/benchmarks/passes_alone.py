"""Prints the seconds that loading a file and a pass take, and Python's peak of bytes in them."""

import pathlib
import sys
import time
import tracemalloc

from mosaic_passes import load, run_pipeline


def main(path: str, pass_name: str, repeats: str) -> None:
    source = pathlib.Path(path).read_bytes()

    def seconds() -> float:
        start = time.process_time()
        diagnostics = run_pipeline(load(source), [pass_name])
        errors = [str(found) for found in diagnostics if found.severity == "error"]
        if errors and pass_name == "mosaic-legalize":
            sys.exit(errors[0])
        return time.process_time() - start

    best = min(seconds() for _ in range(1 + int(repeats)))  # The first has imports to do.
    tracemalloc.start()
    seconds()
    print(best, tracemalloc.get_traced_memory()[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
