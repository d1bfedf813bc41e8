"""Cuts an accumulator into the pieces that each get a TMEM buffer and an MMA.

A piece of 64 rows is loaded in the layout that `wgmma` gave it, so whatever the author did with it
still works. One of 128 rows takes half the time of two of those, but its warps hold other rows:

    wgmma:    rows | w0 w1 w2 w3 | w0 w1 w2 w3 |
    tcgen05:  rows | w0 w0 w1 w1 | w2 w2 w3 w3 |
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import buffers, vectors
from mosaic_passes.ir.mma import MMA, WGMMA, Mma
from mosaic_passes.ir.ops import ancestors, integers_attribute, owner, uses
from mosaic_passes.rewrites.layouts.memory import is_only_stored
from mosaic_passes.rewrites.retarget.to_tcgen05.webs import Link, Web

WGMMA_ROWS = 64


class Grid(NamedTuple):
    rows: tuple[range, ...]
    columns: tuple[range, ...]

    @classmethod
    def of(cls, web: Web, most_rows: int) -> "Grid":
        """Each MMA covers whole pieces. Rows that no `wgmma` can have are left to fitting."""
        m, n = web.type.shape
        step = next((rows for rows in (most_rows, WGMMA_ROWS) if m % rows == 0), m)
        edges = {*range(0, m, step), m}, {0, n}
        for mma, link in web.updates:
            for found, start, size in zip(
                edges, link.corner, mma.op.result.type.shape, strict=True
            ):
                found |= {start, start + size}
        return cls(*(tuple(itertools.starmap(range, itertools.pairwise(sorted(e)))) for e in edges))

    def covered_by(self, mma: Mma, link: Link) -> "Grid":
        spans = zip(self, link.corner, mma.op.result.type.shape, strict=True)
        return Grid(
            *(tuple(p for p in parts if at <= p.start < at + size) for parts, at, size in spans)
        )


def ops_on_tall_values(webs: list[Web]) -> list[ir.Operation]:
    """Those on all the values whose layout would follow from pieces of 128 rows."""
    tall = [web for web in webs if web.type.shape[0] % TMEM_LANES == 0]
    inside = {link.op for web in tall for link in web.links if link.mma}
    inside |= {use.op for web in tall for _, link in web.updates for use in link.sources}
    pending = [value for web in tall for link in web.links for value in link.targets]
    pending += [use.value for web in tall for use in web.stores]
    pending += [mma.operand(LHS) for web in tall for mma, _ in web.updates]
    seen, found = set[ir.Value](), dict[ir.Operation, None]()
    while pending:
        value = pending.pop()
        if value in seen or not vectors.is_vector(value) or vectors.is_fill(value):
            continue
        seen.add(value)
        for op in (owner(value), *(user for user, _ in uses(value))):
            if op.name != WGMMA and op not in inside:
                found[op] = None
                pending += _neighbours(op, value)
    return list(found)


def _neighbours(op: ir.Operation, value: ir.Value) -> Iterator[ir.Value]:
    if op.name in vectors.TERMINATORS:
        _, op, *_ = ancestors(op)
    if op.name in vectors.PASSING_ON:
        yield from (v for each in vectors.PASSING_ON[op.name](op) if value in each for v in each)
    else:
        yield from vectors.vectors_of(op)


def _cuts_rows(op: ir.Operation) -> bool:
    """Whether it separates or joins rows that one piece of 128 would hold."""
    if op.name not in (vectors.SLICE, vectors.CONCAT, vectors.INSERT):
        return False
    heights = {value.type.shape[0] for value in vectors.vectors_of(op)}
    edges = (*heights, *integers_attribute(op, "offsets")[:1])
    return len(heights) > 1 and any(edge % TMEM_LANES for edge in edges)


def is_bound_to_wgmma_layout(op: ir.Operation) -> bool:
    """Whether JAX would find no other layout for its values, although there is one."""
    return op.name == vectors.LAYOUT_CAST or _cuts_rows(op)


def needs_wgmma_layout(op: ir.Operation) -> bool:
    """Whether its values would have to change threads, if 128 rows were one piece."""
    if op.name == vectors.SHAPE_CAST:
        before, after = ([n for n in v.type.shape if n > 1] for v in vectors.vectors_of(op))
        return before != after and not vectors.is_flattened_to_reduce(op)
    if op.name in (buffers.CUSTOM_PRIMITIVE, MMA):
        return True
    return _cuts_rows(op) and not is_only_stored(op)
