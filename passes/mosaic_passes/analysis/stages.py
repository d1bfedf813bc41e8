"""The stages of a buffer in TMEM: equal parts, of which each access stays in one.

TMEM has two dimensions, so a kernel keeps its stages side by side, and slices them out:

    | origin | size |    | size |    |
             |<- pitch ->|
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis.integers import Facts, facts_of
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.ops import constant_value, outside_warp_map, owner
from mosaic_passes.ir.views import Extent

_MAX_DEPTH = 10
_LINEAR = "arith.addi", "arith.muli", "arith.index_cast", "mosaic_gpu.assume_multiple"
_BOUNDS: dict[str, Callable[..., float]] = {
    "arith.addi": operator.add,
    "arith.muli": operator.mul,
    "arith.remsi": lambda _, divisor: divisor - 1,
    "arith.index_cast": float,
    "mosaic_gpu.assume_multiple": float,
}


class Stages(NamedTuple):
    size: int
    pitch: int
    origin: int = 0
    number: int = 1

    def offsets(self, buffer: Buffer, extent: Extent) -> range:
        """Where `extent` may start, counted from the start of its stage."""
        return _offsets(buffer, extent, self.origin, self.pitch)


@derived
def _offsets(buffer: Buffer, extent: Extent, origin: int, pitch: int) -> range:
    terms = (_remainders(value, buffer, pitch) for value in extent.dynamic)
    found = _sums([{extent.start - origin}, *terms], pitch)
    first = min(found)
    return range(first, max(found) + 1, math.gcd(pitch, *(each - first for each in found)))


def _sums(terms: Iterable[set[int]], pitch: int) -> set[int]:
    sums = {0}
    for term in terms:
        sums = {(one + other) % pitch for one in sums for other in term}
    return sums


def _remainders(value: ir.Value, buffer: Buffer, pitch: int, depth: int = _MAX_DEPTH) -> set[int]:
    """Those that `value % pitch` may have. A short loop over chunks reaches only a few."""
    modulus, remainder, _ = facts_of(value, buffer)
    step = math.gcd(modulus, pitch)
    possible = set(range(remainder % step, pitch, step))
    op = owner(value := outside_warp_map(value))
    if len(possible) == 1 or depth == 0:
        return possible
    constants = list(map(constant_value, op.operands))
    if op.name == "scf.for" and value == op.regions[0].blocks[0].arguments[0]:
        start, stop, stride = constants[:3]
        if start is not None and stop is not None and stride:
            return {each % pitch for each in range(start, stop, stride)[:pitch]} or possible
    factors = [each for each in constants if each is not None]
    if op.name not in _LINEAR or (op.name == "arith.muli" and not factors):
        return possible
    terms = [_remainders(each, buffer, pitch, depth - 1) for each in op.operands]
    if op.name == "arith.muli":
        return {one * other % pitch for one in terms[0] for other in terms[1]}
    return _sums(terms, pitch) & possible or possible


def start_facts(buffer: Buffer, extent: Extent) -> Facts:
    terms = (facts_of(value, buffer) for value in extent.dynamic)
    return functools.reduce(Facts.plus, terms, Facts.of_constant(extent.start))


def starts(buffer: Buffer, extent: Extent) -> range:
    """Every start in bounds that is not ruled out."""
    modulus, remainder, least = start_facts(buffer, extent)
    if not modulus:
        return range(remainder, remainder + 1)
    low = max(least or 0, 0)
    high = min(extent.max_start, extent.start + sum(_most(v, buffer) for v in extent.dynamic))
    return range(low + (remainder - low) % modulus, int(high) + 1, modulus)


def _most(value: ir.Value, buffer: Buffer, depth: int = _MAX_DEPTH) -> float:
    """An upper bound, from remainders and the ends of loops."""
    value = outside_warp_map(value)
    if (constant := constant_value(value)) is not None:
        return constant
    op = owner(value)
    if depth == 0 or not op.operands:
        return math.inf
    if op.name == "scf.for" and value == op.regions[0].blocks[0].arguments[0]:
        return _most(op.operands[1], buffer, depth - 1) - 1
    if op.name not in _BOUNDS:
        return math.inf
    is_product = op.name == "arith.muli"
    if is_product and not any(
        (factor := facts_of(each, buffer)).modulus == 0 and factor.remainder > 0
        for each in op.operands
    ):
        return math.inf
    if op.name == "arith.remsi" and not facts_of(op.operands[1], buffer).is_not_negative:
        return math.inf
    return _BOUNDS[op.name](*(_most(each, buffer, depth - 1) for each in op.operands))


@derived
def stages_of(buffer: Buffer, dim: int) -> Stages:
    """If the accesses have none in common, the whole buffer is the one stage."""
    total = buffer.type.shape[dim]
    extents = [access.view.extents[dim] for access in buffer.accesses if buffer.is_traced]
    return holding(buffer, extents, total) or Stages(total, total)


def holding(buffer: Buffer, extents: Iterable[Extent], total: int) -> Stages | None:
    """Those that are as large as the largest of `extents`, in a dimension of `total` elements."""
    reach = {extent: starts(buffer, extent) for extent in extents}
    if not (reach and all(reach.values())):
        return None
    size = max(extent.size for extent in reach)
    largest = (start_facts(buffer, extent) for extent in reach if extent.size == size)
    modulus, remainder, _ = functools.reduce(Facts.either, largest)
    options = [(modulus or total, remainder)]
    if modulus % size == 0:
        options.append((size, remainder % size))
    for pitch, origin in options:
        last = max(each[-1] for each in reach.values())
        stages = Stages(size, pitch, origin, (last - origin) // pitch + 1)
        if pitch >= size and all(
            each[0] >= origin and stages.offsets(buffer, extent)[-1] + extent.size <= size
            for extent, each in reach.items()
        ):
            return stages
    return None
