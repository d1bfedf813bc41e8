"""Shares a grid out between this process and others, and gives the results in order."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from mosaic_sim.machine.snapshot import Snapshot
from mosaic_sim.ptx.errors import Unsupported
from mosaic_sim.runs.footprints import Entangled
from mosaic_sim.runs.jobs import Job, Source
from mosaic_sim.runs.shares import Result, ShareRunner, Shares

# Another process takes about half as long to start, so a shorter run does without.
SECONDS_ALONE = 0.5
# Each further one starts this much later, so that a run which is nearly done starts few.
_SECONDS_BETWEEN_STARTS = 0.02
# What a batch of shares should take at least, to be worth its messages.
_SECONDS_OF_BATCH = 0.1
_SECONDS_BETWEEN_TICKS = 0.1
_WORKER = "mosaic_sim.runs.worker"


class Crew:
    """Under `with`. This process is one of the `workers`."""

    def __init__(
        self, source: Source, job: Job, snapshot: Snapshot, shares: Shares, workers: int
    ) -> None:
        self._source, self._job, self._snapshot, self._shares = source, job, snapshot, shares
        self._vacancies, self._next_start = workers - 1, time.monotonic() + SECONDS_ALONE
        self._claimed = 0
        self._results: dict[int, Result | Exception] = {}
        self._news = threading.Condition()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def results(self, tick: Callable[[], object]) -> Iterator[Result]:
        """Calls `tick` now and then, which may raise. Raises `Entangled`."""
        own = ShareRunner(self._source, self._job, self._snapshot)
        self._cleanup.callback(own.close)

        def tick_and_hire() -> None:
            tick()
            self._hire()

        for index in range(self._shares.number):
            while index not in self._results:
                if claimed := self._claim(1):
                    clusters = self._shares.clusters_of(claimed.start)
                    self._results[claimed.start] = own.run(clusters, tick_and_hire)
                else:
                    self._wait_for(index)
                    tick()
            if isinstance(result := self._results.pop(index), Exception):
                raise result
            yield result

    def _claim(self, most: int) -> range:
        with self._news:
            first, self._claimed = self._claimed, min(self._claimed + most, self._shares.number)
            return range(first, self._claimed)

    def _wait_for(self, index: int) -> None:
        with self._news:
            self._news.wait_for(lambda: index in self._results, _SECONDS_BETWEEN_TICKS)

    def _hire(self) -> None:
        self._vacancies = min(self._vacancies, self._shares.number - self._claimed)
        while self._vacancies and time.monotonic() >= self._next_start:
            self._vacancies -= 1
            self._next_start += _SECONDS_BETWEEN_STARTS
            ours, theirs = multiprocessing.Pipe()
            self._cleanup.enter_context(ours)
            with theirs:
                process = _start_worker(theirs.fileno(), self._snapshot.descriptor)
            feeder = threading.Thread(target=self._feed, args=(ours, process), daemon=True)
            feeder.start()
            for step in (feeder.join, process.wait, process.kill):  # They run in reverse.
                self._cleanup.callback(step)

    def _feed(self, worker: Connection, process: subprocess.Popen[bytes]) -> None:
        """A worker that does not even start claims nothing, and the others do its part."""
        batch, size = range(0), 1
        try:
            worker.send((self._source.ptx, self._job, self._snapshot))
            worker.recv()
            while batch := self._claim(size):
                started = time.monotonic()
                worker.send([self._shares.clusters_of(index) for index in batch])
                results = worker.recv()
                self._post(dict(zip(batch, results, strict=False)))
                if isinstance(results[-1], Entangled) or results[-1].outcome.fault:
                    return
                size = size * 2 if time.monotonic() - started < _SECONDS_OF_BATCH else size
        except (EOFError, OSError):
            self._post(dict.fromkeys(batch, _lost(process)))

    def _post(self, results: dict[int, Result | Exception]) -> None:
        with self._news:
            self._results.update(results)
            self._news.notify()


def _start_worker(connection: int, snapshot: int) -> subprocess.Popen[bytes]:
    """A fork would not be safe beside JAX's threads, and `multiprocessing` reruns the script."""
    variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _WORKER, str(connection), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        pass_fds=(connection, snapshot),
        env=os.environ | variables,
        process_group=0,  # Ctrl-C is for this process, which then ends the worker.
    )


def _lost(process: subprocess.Popen[bytes]) -> Unsupported:
    error = Unsupported(f"a worker of the simulator has ended with status {process.wait()}")
    error.help = "if memory has run out, pass fewer workers"
    return error
