"""Times `mosaic_opt.simulate` beside Pallas's interpreter, and what its settings cost.

Every time includes tracing and compiling. Each side runs in a fresh process, one after the other.
Only the cost of a setting is the simulator's own CPU time, with both sides in one process.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import params

import mosaic_sim
from mosaic_opt.jax_internals.devices import StandIn
from mosaic_passes import TARGETS
from support import numerics
from support.kernels import dense, shipped

_FAMILIES = ("tcgen05", "wgmma")
_REPEATS = 3


_Run = Callable[[Any, list[Any]], Any]


def _production_kernels(count: int) -> list[Any]:
    return list(shipped.SMALL.values())


def _single_tiles(count: int) -> list[Any]:
    drawn = [numerics.VALID[family](seed)[0] for seed in range(count) for family in _FAMILIES]
    return [dense.matmul(), *drawn]


def _simulate(case: Any, inputs: list[Any]) -> Any:
    return case.simulate(*inputs, checks=False)


def _compile_only(case: Any, inputs: list[Any]) -> None:
    assert case.check().ok


def _interpret(case: Any, inputs: list[Any]) -> Any:
    # Some kernels ask how many SMs the GPU has.
    gpu = StandIn(jax.devices()[0], TARGETS[case.arch])
    with params.force_gpu_interpret_mode():
        with (
            mock.patch("jax.extend.backend.get_default_device", return_value=gpu),
            mock.patch("jax.devices", return_value=[gpu]),
            mock.patch("jax.local_devices", return_value=[gpu]),
        ):
            traced = jax.jit(case.fn).trace(*inputs)
        return jax.tree.map(np.asarray, traced.lower().compile()(*inputs))


def _timed(run: _Run, case: Any) -> float | None:
    """The seconds that `run` takes, or None if it fails or its result is wrong."""
    inputs, expected = case.example(np.random.default_rng(0))
    start = time.perf_counter()
    try:
        result = run(case, inputs)
        seconds = time.perf_counter() - start
        if run is not _compile_only:
            case.assert_equal(result, expected)
    except Exception:
        return None
    return seconds


def _time_all(run: _Run, cases: Callable[[int], list[Any]], count: int) -> list[float | None]:
    # The interpreter logs a traceback for each kernel that it cannot run.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    return [_timed(run, case) for case in cases(count)]


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def compare(title: str, cases: Callable[[int], list[Any]], count: int) -> None:
    runs = _simulate, _compile_only, _interpret
    times = [_in_fresh_process(_time_all, run, cases, count) for run in runs]
    simulated, _, interpreted = (sum(map(bool, seconds)) for seconds in times)
    both = [kernel for kernel in zip(*times, strict=True) if all(kernel)]
    ours, compiling, theirs = map(sum, zip(*both, strict=True))
    ratios = sorted(a / b for a, _, b in both)
    print(f"{title}: of {len(times[0])}, {simulated} simulated and {interpreted} interpreted right")
    print(f"  simulate / interpreter        {ours / theirs:.2f}  ({ours:.1f} s / {theirs:.1f} s)")
    print(f"  compiling alone / interpreter {compiling / theirs:.2f}")
    print(f"  by kernel: best {ratios[0]:.2f}, median {median(ratios):.2f}, worst {ratios[-1]:.2f}")


def _seconds_without_and_with(setting: str, case: Any) -> list[float]:
    """The best CPU time of the simulator alone, summed over the case's kernels."""
    run, seconds = mosaic_sim.Program.run, [0.0, 0.0]

    def timed_run(program: Any, launch: Any, memory: Any, checks: Any, **options: Any) -> int:
        turned_on = {"checks": checks, "exact_mma": True}[setting]

        def timed(changes: dict[str, Any]) -> float:
            scratch, start = memory.copy(), time.thread_time()
            run(program, launch, scratch, **options | changes)
            return time.thread_time() - start

        options["workers"] = 1  # Only this thread's time is taken.
        pairs = [(timed({}), timed({setting: turned_on})) for _ in range(_REPEATS)]
        for side, times in enumerate(zip(*pairs, strict=True)):
            seconds[side] += min(times)
        return run(program, launch, memory, **options)

    with mock.patch.object(mosaic_sim.Program, "run", timed_run):
        case.assert_simulates_right()
    return seconds


def measure_cost(setting: str, title: str, cases: list[Any]) -> None:
    times = [_seconds_without_and_with(setting, case) for case in cases]
    off, on = map(sum, zip(*times, strict=True))
    ratios = sorted(b / a for a, b in times)
    print(f"{title}: {setting} on / off {on / off:.2f}  ({on:.1f} s / {off:.1f} s)")
    print(f"  by kernel: best {ratios[0]:.2f}, median {median(ratios):.2f}, worst {ratios[-1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30, help="random kernels of each family")
    parser.add_argument("--only-checks", action="store_true", help="time nothing but the checks")
    parser.add_argument("--only-exact-mma", action="store_true", help="time nothing but exact_mma")
    options = parser.parse_args()
    count = options.count
    if options.only_exact_mma:
        measure_cost("exact_mma", "Production kernels", _production_kernels(count))
        return
    measure_cost("checks", "Production kernels", _production_kernels(count))
    measure_cost("checks", "Single tiles", _single_tiles(count))
    if options.only_checks:
        return
    compare("Production kernels", _production_kernels, count)
    compare("Single tiles", _single_tiles, count)


if __name__ == "__main__":
    main()
