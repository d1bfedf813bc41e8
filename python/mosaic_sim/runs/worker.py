"""The process that runs shares for a `Crew`. It gets its connection and its parent's id."""

import contextlib
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from mosaic_sim.runs.footprints import Entangled
from mosaic_sim.runs.jobs import Source
from mosaic_sim.runs.shares import Result, ShareRunner


def serve(crew: Connection, parent: int) -> None:
    def end_if_orphaned() -> None:
        if os.getppid() != parent:
            sys.exit()

    ptx, job, snapshot = crew.recv()
    runner = ShareRunner(Source(ptx), job, snapshot)
    crew.send("ready")
    while True:
        crew.send(_results(runner, crew.recv(), end_if_orphaned))


def _results(
    runner: ShareRunner, batch: list[range], tick: Callable[[], None]
) -> list[Result | Entangled]:
    """Up to the first that ends the run."""
    results: list[Result | Entangled] = []
    for clusters in batch:
        try:
            results.append(result := runner.run(clusters, tick))
        except Entangled as entangled:
            return [*results, entangled]
        if result.outcome.fault:
            break
    return results


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
