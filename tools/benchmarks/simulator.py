"""Times `mosaic_opt.simulate` beside Pallas's interpreter, and against the size of the grid.

Every time includes tracing and compiling. Each side runs in a fresh process, one after the other.
"""

import argparse
import concurrent.futures
import contextlib
import io
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import params

from support import dense, numerics, shipped

_FAMILIES = ("tcgen05", "wgmma")
_MATMUL_SIZE = 512
_BLOCK_COUNTS = (16, 64, 256, 1024)


def _cases(count: int) -> list[Any]:
    drawn = [numerics.VALID[family](seed)[0] for seed in range(count) for family in _FAMILIES]
    return [dense.matmul(), *drawn]


def _simulate(case: Any, inputs: list[Any]) -> Any:
    return case.simulate(*inputs)


def _interpret(case: Any, inputs: list[Any]) -> Any:
    with params.force_gpu_interpret_mode(), contextlib.redirect_stderr(io.StringIO()):
        return np.asarray(jax.jit(case.fn)(*inputs))


def _timed(run: Callable[[Any, list[Any]], Any], case: Any) -> float | None:
    """The seconds that `run` takes, or None if it gives no result or a wrong one."""
    inputs, expected = case.example(np.random.default_rng(0))
    start = time.perf_counter()
    try:
        result = run(case, inputs)
    except Exception:
        return None
    seconds = time.perf_counter() - start
    return seconds if np.array_equal(result, expected.astype(result.dtype)) else None


def _time_all(run: Callable[[Any, list[Any]], Any], count: int) -> list[float | None]:
    return [_timed(run, case) for case in _cases(count)]


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def compare_with_interpreter(count: int) -> None:
    ours, theirs = (_in_fresh_process(_time_all, run, count) for run in (_simulate, _interpret))
    simulated, interpreted = (sum(map(bool, times)) for times in (ours, theirs))
    print(f"Right, of {len(ours)} kernels: {simulated} simulated, {interpreted} interpreted")
    both = [(a, b) for a, b in zip(ours, theirs, strict=True) if a and b]
    later = sorted(both[1:], key=lambda times: times[0] / times[1])
    rows = {
        "all together": (sum(a for a, _ in both), sum(b for _, b in both)),
        "the first of a process": both[0],
        "the median later one": later[len(later) // 2],
        "the worst later one": later[-1],
    }
    print(f"Simulator / interpreter, on the {len(both)} that both run:")
    for name, (a, b) in rows.items():
        print(f"  {name:24} {a / b:5.2f}  ({a:.2f} s / {b:.2f} s)")


def measure_scaling() -> None:
    def seconds(side: int) -> float:
        case = shipped.blackwell_matmul(shipped.Sizes(side, side, _MATMUL_SIZE))
        return _timed(_simulate, case) or math.nan

    print(f"JAX's Blackwell matmul, with K={_MATMUL_SIZE}:")
    print(f"  {_MATMUL_SIZE} cubed, the first of a process: {seconds(_MATMUL_SIZE):.1f} s")
    times = [(n, seconds(shipped.TILES["tile_m"] * math.isqrt(n))) for n in _BLOCK_COUNTS]
    for (fewer, before), (blocks, taken) in itertools.pairwise(times):
        each = 1e3 * (taken - before) / (blocks - fewer)
        print(f"  {blocks:4} blocks: {taken:4.1f} s, or {each:.1f} ms for each beyond {fewer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30, help="random kernels of each family")
    compare_with_interpreter(max(parser.parse_args().count, 2))
    measure_scaling()


if __name__ == "__main__":
    main()
