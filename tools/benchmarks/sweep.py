"""Times `sweep` beside a loop over `check`, on a tuning space of JAX's Blackwell matmul.

The sweep's time includes starting its processes. The loop runs in this one, which is warm.
"""

import argparse
import collections
import functools
import itertools
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import tqdm
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as matmul

import mosaic_opt

GOAL = 0.6
_OPERANDS = [jax.ShapeDtypeStruct(shape, "float16") for shape in ((4096, 4096), (4096, 8192))]
_CHOICES = {
    "tile_m": (128,),
    "tile_n": (64, 128, 256),
    "tile_k": (32, 64, 128),
    "max_concurrent_steps": (2, 3, 4, 6),
    "collective": (False, True),
    "epilogue_tile_n": (32, 64),
    "grid_minor_dim": tuple(matmul.MatmulDimension),
    "grid_tile_width": (1, 8),
}


def tuning_space() -> list[Any]:
    """In an order of which any start is a fair sample."""
    space = [
        matmul.TuningConfig(**dict(zip(_CHOICES, values, strict=True)))
        for values in itertools.product(*_CHOICES.values())
    ]
    random.Random(0).shuffle(space)
    return space


def build(config: Any) -> Callable[..., Any]:
    return functools.partial(matmul.matmul_kernel, config=config)


def _verdict(report: mosaic_opt.Report) -> object:
    return report.ok, [(d.rule, d.severity, d.message) for d in report.diagnostics]


def main() -> int:
    space = tuning_space()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="of configurations (default: 200)")
    count = parser.parse_args().count
    if not 1 <= count <= len(space):
        parser.error(f"--count is from 1 to {len(space)}, not {count}")
    configs = space[:count]

    start = time.perf_counter()
    rows = mosaic_opt.sweep(build, configs, *_OPERANDS)
    swept = time.perf_counter() - start

    mosaic_opt.check(build(matmul.TuningConfig(128, 128, 64, 5, False)), *_OPERANDS)
    start = time.perf_counter()
    progress = tqdm.tqdm(configs, "loop", unit="config", leave=False, disable=None)
    reports = [mosaic_opt.check(build(config), *_OPERANDS) for config in progress]
    looped = time.perf_counter() - start

    pairs = zip(rows, reports, strict=True)
    differing = [(row, report) for row, report in pairs if _verdict(row) != _verdict(report)]
    for row, report in differing:
        print(f"The sweep says:\n{row}\nbut `check` says:\n{str(report) or 'ok'}\n")
    kinds = collections.Counter("ok" if row.ok else row.rule for row in rows).most_common()
    print(f"{count} configurations: " + ", ".join(f"{number} {kind}" for kind, number in kinds))
    print(f"Verdicts that equal those of `check`: {count - len(differing)} of {count}")
    ratio, cores = swept / looped, len(os.sched_getaffinity(0))
    print(
        f"Sweep / loop on {cores} cores: {ratio:.2f}  ({swept:.1f} s / {looped:.1f} s); "
        f"the goal of at most {GOAL} is {'met' if ratio <= GOAL else 'missed'}"
    )
    return int(bool(differing) or ratio > GOAL)


if __name__ == "__main__":
    sys.exit(main())
