"""What holds for every value that an index takes: its remainder, and how low it can be.

`divisibility` has the smaller set of facts that JAX's layout inference can follow too.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import LAUNCH, Kernel, axis_of, grid_around
from mosaic_passes.ir.ops import (
    BRANCHES,
    constant_value,
    integer_attribute,
    outside_warp_map,
    producer,
)
from mosaic_passes.ir.vectors import FOR_BOUNDS, yielded

# The ops that give a block's or a thread's place in the launch, or a size of it.
_LAUNCH_QUERIES = ("gpu.", "nvvm.read.ptx.sreg.")
# Python's stack ends long before an unrolled loop does.
_MAX_DEPTH = 100


class Facts(NamedTuple):
    """The value is `remainder` plus a multiple of `modulus`, which is 0 for a constant."""

    modulus: int = 1
    remainder: int = 0
    least: int | None = None

    @classmethod
    def of_constant(cls, value: int) -> "Facts":
        return cls(0, value, value)

    @property
    def is_not_negative(self) -> bool:
        return self.least is not None and self.least >= 0

    def remainder_by(self, divisor: int) -> int | None:
        """None if it varies, or may."""
        return None if self.modulus % divisor else self.remainder % divisor

    def plus(self, other: "Facts") -> "Facts":
        least = None if self.least is None or other.least is None else self.least + other.least
        return _facts(
            math.gcd(self.modulus, other.modulus), self.remainder + other.remainder, least
        )

    def times(self, other: "Facts") -> "Facts":
        (m, r, low), (n, s, other_low) = self, other
        keeps_order = (self.is_not_negative and other.is_not_negative) or any(
            factor.modulus == 0 and factor.is_not_negative for factor in (self, other)
        )
        least = (
            low * other_low if keeps_order and low is not None and other_low is not None else None
        )
        return _facts(math.gcd(m * n, m * s, n * r), r * s, least)

    def either(self, other: "Facts") -> "Facts":
        modulus = math.gcd(self.modulus, other.modulus, self.remainder - other.remainder)
        least = None if self.least is None or other.least is None else min(self.least, other.least)
        return _facts(modulus, self.remainder, least)


_UNKNOWN, _NOT_NEGATIVE = Facts(), Facts(least=0)


def _facts(modulus: int, remainder: int, least: int | None) -> Facts:
    return Facts(modulus, remainder % modulus, least) if modulus else Facts.of_constant(remainder)


def _one_of(options: Iterable[Facts]) -> Facts:
    return functools.reduce(Facts.either, options)


def _larger(x: Facts, y: Facts) -> Facts:
    bounds = [least for least in (x.least, y.least) if least is not None]
    return x.either(y)._replace(least=max(bounds, default=None))


def _remainder(x: Facts, y: Facts) -> Facts:
    modulus = math.gcd(x.modulus, y.modulus, y.remainder)
    return _facts(modulus, x.remainder, 0 if x.is_not_negative else None)


def _quotient(x: Facts, y: Facts) -> Facts:
    least = 0 if x.is_not_negative and y.is_not_negative else None
    if y.modulus == 0 and y.remainder > 0 and x.remainder_by(y.remainder) == 0:
        return _facts(x.modulus // y.remainder, x.remainder // y.remainder, least)
    return Facts(least=least)


def _masked(x: Facts, y: Facts) -> Facts:
    """The low bits that are zero in either stay zero."""
    factors = (math.gcd(each.modulus, each.remainder) for each in (x, y))
    least = 0 if x.is_not_negative or y.is_not_negative else None
    return Facts(max(max(factor & -factor, 1) for factor in factors), 0, least)


def _shifted_left(x: Facts, y: Facts) -> Facts:
    is_known = y.modulus == 0 and 0 <= y.remainder < 31
    return x.times(Facts.of_constant(1 << y.remainder)) if is_known else _UNKNOWN


def _if_not_negative(rule: Callable[..., Facts]) -> Callable[..., Facts]:
    """An unsigned op equals the signed one only there."""
    return lambda *each: rule(*each) if all(x.is_not_negative for x in each) else _UNKNOWN


_RULES: dict[str, Callable[..., Facts]] = {
    "arith.addi": Facts.plus,
    "arith.subi": lambda x, y: x.plus(y.times(Facts.of_constant(-1))),
    "arith.muli": Facts.times,
    "arith.shli": _shifted_left,
    "arith.andi": _masked,
    "arith.maxsi": _larger,
    "arith.minsi": Facts.either,
    "arith.remsi": _remainder,
    "arith.divsi": _quotient,
    "arith.maxui": _if_not_negative(_larger),
    "arith.minui": _if_not_negative(Facts.either),
    "arith.remui": _if_not_negative(_remainder),
    "arith.divui": _if_not_negative(_quotient),
    "arith.shrui": _if_not_negative(lambda x, y: _NOT_NEGATIVE),
    "arith.shrsi": _if_not_negative(lambda x, y: _NOT_NEGATIVE),
    "arith.index_cast": lambda x: x,
    "arith.extsi": lambda x: x,
    "arith.index_castui": _if_not_negative(lambda x: x),
    "arith.extui": lambda x: x if x.is_not_negative else _NOT_NEGATIVE,
}
# For the ops that give one of their operands: which those are.
_CHOICES = {"arith.select": (1, 2), "nvvm.shfl.sync": (1,)}


def facts_of(value: ir.Value, cache: Kernel | Buffer) -> Facts:
    """Indices are taken not to overflow, and `pl.multiple_of` to be true."""
    return _Derivation(_known(cache)).of(value, 0)


@derived
def _known(cache: Kernel | Buffer) -> dict[ir.Value, Facts]:
    return {}


class _Derivation:
    def __init__(self, known: dict[ir.Value, Facts]) -> None:
        self._known = known

    def of(self, value: ir.Value, depth: int) -> Facts:
        if (facts := self._known.get(value)) is None:
            if depth > _MAX_DEPTH:
                return _UNKNOWN
            facts = self._known[value] = self._derive(value, depth + 1)
        return facts

    def _derive(self, value: ir.Value, depth: int) -> Facts:
        if (op := producer(value)) is None:
            if (outside := outside_warp_map(value)) != value:
                return self.of(outside, depth)
            return self._of_argument(ir.BlockArgument(value), depth)
        if rule := _RULES.get(op.name):
            return rule(*[self.of(operand, depth) for operand in op.operands])
        if (constant := constant_value(value)) is not None:
            return Facts.of_constant(constant)
        if op.name in _CHOICES:
            return _one_of(self.of(op.operands[number], depth) for number in _CHOICES[op.name])
        if op.name == "mosaic_gpu.assume_multiple":
            inner, factor = self.of(op.operands[0], depth), integer_attribute(op, "multiple")
            if inner.remainder_by(factor) is not None:
                return inner
            own = inner.modulus if inner.remainder == 0 else 1
            return Facts(math.lcm(own, factor), 0, inner.least)
        number = ir.OpResult(value).result_number
        if op.name == "scf.for":
            return self.of(op.regions[0].blocks[0].arguments[1 + number], depth)
        if op.name in BRANCHES:
            return _one_of(
                self.of(yielded(region.blocks[0])[number], depth) for region in op.regions
            )
        if op.name == "gpu.block_id" and (grid := grid_around(op)) and grid[axis_of(op)] == 1:
            return Facts.of_constant(0)
        return _NOT_NEGATIVE if op.name.startswith(_LAUNCH_QUERIES) else _UNKNOWN

    def _of_argument(self, argument: ir.BlockArgument, depth: int) -> Facts:
        owner, number = argument.owner.owner.operation, argument.arg_number
        if owner.name != "scf.for":
            return _NOT_NEGATIVE if owner.name == LAUNCH else _UNKNOWN
        if number == 0:
            start, _, step = (self.of(bound, depth) for bound in list(owner.operands)[:FOR_BOUNDS])
            return start.plus(step.times(_NOT_NEGATIVE))
        # What holds at first is weakened until a step of the loop keeps it true.
        assumed = self.of(owner.operands[FOR_BOUNDS + number - 1], depth)
        carried = yielded(owner.regions[0].blocks[0])[number - 1]
        while True:
            trial = _Derivation(self._known | {argument: assumed})
            weaker = assumed.either(trial.of(carried, depth))
            if weaker.least != assumed.least:
                weaker = weaker._replace(least=0 if weaker.is_not_negative else None)
            if weaker == assumed:
                return assumed
            assumed = weaker
