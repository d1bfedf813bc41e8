"""Compares `mosaic_opt.check` with JAX and ptxas on generated kernels."""

import argparse
import os
import sys

from support import generated
from support.differential import report
from support.differential.cache import TruthCache
from support.differential.compare import compare_all
from support.differential.truth import TIME_LIMIT


def _positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def _parser():
    parser = argparse.ArgumentParser(prog="python -m support.differential", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=[0])
    add("--count", type=_positive, default=250, help="kernels for each seed, all distinct")
    add("--family", nargs="+", action="extend", choices=generated.FAMILIES)
    add("--config", action="append", help="a config as a run printed it, instead of a sample")
    add("--jobs", type=_positive, default=min(os.cpu_count() or 1, 8))
    add("--cache", metavar="FILE", help="keeps the toolchain's answers for later runs")
    add("--time-limit", type=_positive, default=TIME_LIMIT, help="CPU seconds for JAX's lowering")
    add("--verbose", action="store_true", help="also print the kernels on which both agree")
    return parser


def main(argv=None):
    options = _parser().parse_args(argv)
    configs = [generated.parse(text) for text in options.config or ()]
    families = tuple(options.family or generated.FAMILIES)
    for seed in () if options.config else options.seeds:
        configs += generated.sample(seed, options.count, families, exclude=configs)
    cache = options.cache and TruthCache(options.cache, options.time_limit)

    def progress(text):
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    outcomes = []
    for outcome in compare_all(configs, min(options.jobs, len(configs)), cache, options.time_limit):
        outcomes.append(outcome)
        if options.verbose or options.config or report.complaints(outcome):
            progress("")
            print(report.describe(outcome), flush=True)
        progress(f"{len(outcomes)} of {len(configs)} kernels")
    progress("")
    print(f"\n{report.summary(outcomes)}")
    return 0 if report.passes(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
