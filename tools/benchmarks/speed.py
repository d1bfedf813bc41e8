"""Times the passes and `compile` beside unmodified JAX, and against the size of the module."""

import argparse
import compileall
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax

import mosaic_opt
import mosaic_passes
import mosaic_tools
from support import under_jit
from support.kernels import shipped, statements, unrolled

_HERE = pathlib.Path(__file__).parent
_UNSWIZZLED = partial(unrolled.matmul, swizzle=16)
_SHORT = partial(unrolled.matmul, m=32)
# Small and few, since each step's padded buffers get SMEM of their own.
_SEPARATE = partial(_SHORT, n=16, k=16, swizzle=32, shared=False)
_UNLIKE = partial(statements.products, shape=statements.unlike_shapes, is_loop=True)
# By name: a kernel of so many steps, the steps of its smaller form, and the pass.
_GROWING: dict[str, tuple[Callable[[int], Any], int, str]] = {
    "verifying a valid kernel": (unrolled.matmul, 12, "verify"),
    "verifying a fault in each step": (partial(_UNSWIZZLED, shared=False), 12, "verify"),
    "re-swizzling shared buffers": (_UNSWIZZLED, 12, "legalize"),
    "re-swizzling each step's buffers": (partial(_UNSWIZZLED, shared=False), 12, "legalize"),
    "padding each step's transfer": (unrolled.transfers, 12, "legalize"),
    "padding MMAs that share buffers": (_SHORT, 12, "legalize"),
    "padding MMAs that share nothing": (_SEPARATE, 8, "legalize"),
    "padding steps of unlike shapes": (_UNLIKE, 6, "legalize"),
    "padding independent statements": (statements.products, 6, "legalize"),
    "replacing independent dots": (partial(statements.products, op="dot"), 6, "legalize"),
    "mending independent copies": (statements.copies, 12, "legalize"),
}


class Row(NamedTuple):
    name: str
    value: float
    goal: float
    detail: str

    def __str__(self) -> str:
        verdict = "met" if self.value <= self.goal else "MISSED"
        return f"| {self.name} | {self.value:.3g} | {self.goal:g} | {self.detail} | {verdict} |"


def _ratio(name: str, ours: float, theirs: float, goal: float, unit: str = "s") -> Row:
    return Row(name, ours / theirs, goal, f"{ours:.3g} {unit} / {theirs:.3g} {unit}")


def _median_ratio(name: str, rounds: Iterable[tuple[float, float]], goal: float) -> Row:
    """A shared machine's speed drifts, so each round times both sides, turn by turn."""
    ordered = sorted(rounds, key=lambda seconds: seconds[0] / seconds[1])
    row = _ratio(name, *ordered[len(ordered) // 2], goal)
    lowest, highest = (ours / theirs for ours, theirs in (ordered[0], ordered[-1]))
    return row._replace(detail=f"{row.detail}; rounds from {lowest:.3g} to {highest:.3g}")


def _whole_process(*command: str | pathlib.Path) -> tuple[float, float]:
    """Seconds, and the peak of resident megabytes. A small launcher keeps ours out of that."""
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss;"
        "print(time.perf_counter() - start, peak * 1024e-6)"
    )
    seconds, megabytes = _numbers_from("-c", launcher, *command)
    return seconds, megabytes


def _numbers_from(*arguments: str | pathlib.Path) -> list[float]:
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    return [float(word) for word in run.stdout.split()]


def _saved(case: Any, path: pathlib.Path) -> pathlib.Path:
    path.write_text(case.capture(), encoding="utf-8")
    return path


def command_line(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    kernel = _saved(shipped.CASES["blackwell_matmul"], folder / "matmul.mlir")
    # pip has compiled JAX's modules, but not those of a checkout.
    for package in (mosaic_passes, mosaic_tools):
        compileall.compile_dir(package.__path__[0], quiet=1)
    verify = pathlib.Path(sys.executable).with_name("mosaic-opt"), kernel, "--mosaic-verify"
    stock = sys.executable, _HERE / "first_error.py"
    rounds, megabytes = [], 0.0
    for _ in range(repeats):
        before = [_whole_process(*verify) for _ in range(3)]
        theirs, _ = _whole_process(*stock)
        seconds, sizes = zip(*before, *(_whole_process(*verify) for _ in range(3)), strict=True)
        rounds.append((statistics.mean(seconds), theirs))
        megabytes = max(megabytes, *sizes)
    yield _median_ratio("`--mosaic-verify` / JAX's first error", rounds, 0.15)
    yield Row("`--mosaic-verify`, MB", megabytes, 150, "")


def _seconds_to_lower(case: Any, enabled: bool) -> float:
    jax.clear_caches()
    gc.collect()
    with under_jit.on_absent_gpu(case) as args:
        start = time.process_time()
        with mosaic_opt.enable() if enabled else contextlib.nullcontext():
            jax.jit(case.fn).lower(*args)
        return time.process_time() - start


def enabling(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    def one_round() -> tuple[float, float]:
        seconds = dict.fromkeys((True, False), 0.0)
        for case in shipped.CASES.values():
            for enabled in (True, False, False, True):
                seconds[enabled] += _seconds_to_lower(case, enabled) / 2
        return seconds[True], seconds[False]

    for case in shipped.CASES.values():
        _seconds_to_lower(case, True)  # Whichever side came first would fill Python's caches.
    rounds = [one_round() for _ in range(repeats)]
    yield _median_ratio("Lowering with / without `enable()`", rounds, 1.03)


def _compile_with_jax(case: Any) -> None:
    with under_jit.on_absent_gpu(case) as args:
        lowered = jax.jit(case.fn).lower(*args)
    lowered.compile()


def _compile_with_us(case: Any) -> None:
    mosaic_opt.compile(case.fn, *case.args, arch=case.arch)


def _seconds_to_compile(compile_: Callable[[Any], None], arch: str) -> list[float]:
    """JAX compiles a kernel only once in a process, and for one architecture."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    under_jit.use_wheel_ptxas()
    compile_(next(case for case in shipped.SMALL.values() if case.arch == arch))
    seconds = []
    for case in (case for case in shipped.CASES.values() if case.arch == arch):
        start = time.perf_counter()
        compile_(case)
        seconds.append(time.perf_counter() - start)
    return seconds


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compiling(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    def one_round() -> tuple[float, float]:
        seconds = dict.fromkeys((_compile_with_us, _compile_with_jax), 0.0)
        for arch in sorted({case.arch for case in shipped.CASES.values()}):
            for side in seconds:
                seconds[side] += sum(_in_fresh_process(_seconds_to_compile, side, arch))
        return seconds[_compile_with_us], seconds[_compile_with_jax]

    rounds = [one_round() for _ in range(repeats)]
    yield _median_ratio("`compile` / JAX's lowering and compiling", rounds, 1.15)


def growth(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    """In steps and not in ops, of which a kernel has many that are the same at every size."""
    for name, (build, steps, pass_name) in _GROWING.items():
        files = (_saved(build(n), folder / f"{n}.mlir") for n in (steps, 10 * steps))
        large, small, *seconds = _numbers_from(
            _HERE / "passes_alone.py", *files, f"mosaic-{pass_name}", str(repeats)
        )
        rounds = zip(seconds[::2], seconds[1::2], strict=True)
        yield _median_ratio(f"Ten times the steps, {name}: time", rounds, 12)
        yield _ratio("The same: memory", large / 1e6, small / 1e6, 12, "MB")


PARTS = {"cli": command_line, "enable": enabling, "compile": compiling, "growth": growth}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--repeats", type=int, default=5, help="rounds, whose median counts")
    options = parser.parse_args()
    print("| Measure | Value | Goal | From | |\n|---|---:|---:|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for part in options.only or PARTS:
            for row in PARTS[part](pathlib.Path(folder), options.repeats):
                print(row, flush=True)
                missed |= row.value > row.goal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
