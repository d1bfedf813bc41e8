"""Simulates seeded random kernels, and compares their results with NumPy's."""

import argparse
import collections
import functools
import random
import sys

import mosaic_opt
from mosaic_passes.rules import at_run_time
from support import generated
from support.kernels import rewritable

EQUAL, REFUSED, FAULT, WRONG = "equal", "refused", "fault", "wrong"
# The rules of the errors that only running a kernel can raise.
_AT_RUN_TIME = {rule.name for rule in (*at_run_time.FAULTS, *at_run_time.CHECKS)}


def _valid(family, seed):
    config = generated.FAMILIES[family].sound(random.Random(f"{family} {seed}"))
    return config.case(), config


VALID = {name: functools.partial(_valid, name) for name in ("tcgen05", "wgmma", "mma", "sparse")}
REWRITTEN = {name: functools.partial(rewritable.draw, name) for name in rewritable.FAMILIES}
FAMILIES = VALID | REWRITTEN


def judge(family, seed):
    """The verdict on one kernel, and the details. Odd seeds run one warp at a time."""
    case, description = FAMILIES[family](seed)
    is_rewritten = family in REWRITTEN
    try:
        remarks = case.assert_simulates_right(seed, legalize=is_rewritten, lockstep=seed % 2 == 0)
    except mosaic_opt.KernelError as error:
        at_run_time = any(d.rule in _AT_RUN_TIME for d in error.diagnostics)
        return FAULT if at_run_time else REFUSED, f"{description}\n{error}"
    except AssertionError as error:
        return WRONG, f"{description}\n{error}"
    assert is_rewritten == any(d.severity == "remark" for d in remarks), description
    return EQUAL, str(description)


def main():
    parser = argparse.ArgumentParser(prog="python -m support.numerics", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="kernels of each family")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    is_sound = True
    for family in options.family:
        counts = collections.Counter()
        for seed in range(options.first_seed, options.first_seed + options.count):
            verdict, details = judge(family, seed)
            counts[verdict] += 1
            if verdict != EQUAL:
                print(f"{family}, seed {seed}: {verdict}: {details}\n", flush=True)
        print(family, *(f"{counts[v]} {v}" for v in (EQUAL, REFUSED, FAULT, WRONG)), sep="\t")
        is_sound &= not (counts[FAULT] or counts[WRONG])
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
