"""Prefetches and cache policies, which change no result."""

import numpy as np

from mosaic_sim.machine.masks import WARPGROUP
from mosaic_sim.ops.decoding import Op, Step, instruction, nothing
from mosaic_sim.ops.operands import writer


def _take_cache_levels(op: Op) -> None:
    while op.match(r"L[12](::\w+)?"):
        pass


@instruction("prefetch", "prefetchu", "applypriority", "cp.async.bulk.prefetch")
def _prefetch(op: Op) -> Step:
    op.space()
    op.flag("tensormap")
    _take_cache_levels(op)
    return nothing


@instruction("cp.async.bulk.prefetch.tensor")
def _prefetch_tensor(op: Op) -> Step:
    op.match(r"[1-5]d")
    op.option("tile", "tile::gather4", "im2col", "im2col::w", "im2col::w::128")
    return _prefetch(op)


@instruction("createpolicy")
def _create_policy(op: Op) -> Step:
    op.choice("range", "fractional", "cvt")
    op.space()
    _take_cache_levels(op)
    write, opaque = writer(op.operands[0], op.choice("b64")), np.zeros(WARPGROUP, np.uint64)
    return lambda t: write(t, opaque)
