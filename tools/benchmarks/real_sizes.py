"""Times `simulate` on JAX's kernels at production sizes, beside NumPy, and measures its memory.

Each kernel runs in a fresh process, with the checks on. Its time includes tracing and compiling.
The unit is NumPy's float32 product of two 4096 x 4096 matrices, on all the cores.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import pathlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.kernels import shipped

_SIDE = 4096
_CUBE = shipped.Sizes(_SIDE, _SIDE, _SIDE)
_PRODUCTION = shipped.Sizes(_SIDE, 2 * _SIDE, _SIDE, heads=(1, _SIDE, 16, 128))
# With the most units that each may take. docs/evidence.md says where the goals come from.
KERNELS: dict[str, tuple[Callable[[], Any], int]] = {
    "Blackwell matmul": (lambda: shipped.blackwell_matmul(_CUBE), 30),
    "Hopper matmul": (lambda: shipped.hopper_matmul(_PRODUCTION), 48),
    "Attention": (lambda: shipped.attention(_PRODUCTION), 58),
}
# The bytes that a simulation takes for each further byte of a kernel's inputs and outputs.
MEMORY_GOAL = 3
_COPIED_ROWS = (4096, 12288)
_TILE = (128, 256)


def _unit() -> float:
    a, seconds = np.ones((_SIDE, _SIDE), np.float32), []
    for _ in range(5):
        start = time.perf_counter()
        a @ a
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _seconds(name: str, workers: int | None) -> float:
    case = KERNELS[name][0]()
    inputs, expected = case.example(np.random.default_rng(0))
    start = time.perf_counter()
    result = case.simulate(*inputs, workers=workers)
    seconds = time.perf_counter() - start
    case.assert_equal(result, expected)
    return seconds


def _copy(rows: int, workers: int | None) -> None:
    def body(x: Any, out: Any, smem: Any, loaded: Any) -> None:
        tile = tuple(pl.ds(lax.axis_index(a) * n, n) for a, n in zip("mn", _TILE, strict=True))
        plgpu.copy_gmem_to_smem(x.at[tile], smem, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(smem, out.at[tile])
        plgpu.wait_smem_to_gmem(0)

    x = np.ones((rows, 2 * _SIDE), np.float32)
    kernel = plgpu.kernel(
        body,
        out_type=x,
        scratch_types=[plgpu.SMEM(_TILE, x.dtype), plgpu.Barrier()],
        grid=tuple(size // n for size, n in zip(x.shape, _TILE, strict=True)),
        grid_names=("m", "n"),
    )
    assert np.asarray(mosaic_opt.simulate(kernel, x, workers=workers)).min() == 1


def _bytes_in_use() -> int:
    """By the processes below this one: their own memory, and the nameless files that they share."""
    own, files, unvisited = 0, {}, [os.getpid()]
    for pid in unvisited:
        folder = pathlib.Path(f"/proc/{pid}")
        with contextlib.suppress(OSError):  # It has just ended.
            own += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", (folder / "status").read_text())))
            for children in folder.glob("task/*/children"):
                unvisited += map(int, children.read_text().split())
            for file in folder.glob("fd/*"):
                if str(file.readlink()).startswith("/memfd:"):
                    files[file.stat().st_ino] = file.stat().st_size
    return 1024 * own + sum(files.values())


def _fresh_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _peak_bytes(rows: int, workers: int | None) -> int:
    with _fresh_process() as process:
        run, peak = process.submit(_copy, rows, workers), 0
        while not concurrent.futures.wait([run], timeout=0.01).done:
            peak = max(peak, _bytes_in_use())
        run.result()
    return peak


def _row(title: str, value: float, detail: str, goal: float) -> bool:
    verdict = "met" if value <= goal else "missed"
    print(
        f"{title:17} {value:5.1f}  ({detail}); the goal of at most {goal} is {verdict}", flush=True
    )
    return value <= goal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*KERNELS, "Memory"], help="one row")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    options, are_met = parser.parse_args(), []
    for name, (_, goal) in KERNELS.items():
        if options.only in (None, name):
            before = _unit()
            with _fresh_process() as process:
                seconds = process.submit(_seconds, name, options.workers).result()
            unit = (before + _unit()) / 2
            are_met.append(_row(name, seconds / unit, f"{seconds:.1f} s / {unit:.2f} s", goal))
    if options.only in (None, "Memory"):
        small, large = (_peak_bytes(rows, options.workers) for rows in _COPIED_ROWS)
        array = (_COPIED_ROWS[1] - _COPIED_ROWS[0]) * 2 * _SIDE * 4
        taken = large - small - array  # The caller has the input before the simulation starts.
        detail = f"{taken >> 20} MiB more for {2 * array >> 20} MiB more of arrays"
        are_met.append(_row("Memory", taken / (2 * array), detail, MEMORY_GOAL))
    return int(not all(are_met))


if __name__ == "__main__":
    sys.exit(main())
