"""An integer as a formula of the block, the thread and the steps of the loops around it.

`sampling` runs a kernel from its start, and so sees only its first blocks and steps. A formula has
a value at any point, such as the last step of the last block.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis import arithmetic
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel, axis_of
from mosaic_passes.ir.ops import (
    BRANCHES,
    ancestors,
    constant_value,
    integer_attribute,
    integers_attribute,
    outside_warp_map,
    producer,
)
from mosaic_passes.ir.vectors import FOR_BOUNDS, yielded

BLOCK, THREAD, STEP, CONSTANT = "block", "thread", "step", "constant"
_ADD, _SUBTRACT, _MULTIPLY, _SELECT = "arith.addi", "arith.subi", "arith.muli", "arith.select"
_LESS, _EQUAL, _UNKNOWN = "less", "equal", "unknown"
_QUOTIENTS = ("arith.divsi", "arith.floordivsi", "arith.divui")
# A result of these that has wrapped makes the next one wrong. Masks, remainders and unsigned ops
# are how hashes and random numbers use a wrapped value on purpose.
_PASS_ON_A_WRAP = frozenset(
    (
        *(_ADD, _SUBTRACT, _MULTIPLY, _SELECT, "arith.shli", "arith.shrsi", "arith.divsi"),
        *("arith.floordivsi", "arith.maxsi", "arith.minsi", "arith.extsi", "arith.trunci"),
        *("arith.index_cast", "mosaic_gpu.assume_multiple"),
    )
)
_INDEX_BITS = 32
_IS_EQUAL = 0
# Python's stack ends long before an unrolled loop does.
_MAX_DEPTH = 100


@dataclasses.dataclass(eq=False, slots=True)
class Formula:
    # Of an op, or one of the kinds above.
    name: str
    operands: tuple["Formula", ...] = ()
    op: ir.Operation | None = None
    width: int = 64
    # The value of a constant, or the axis of a block or a thread.
    number: int = 0
    # The largest magnitude, with the kernel's data taken as zero. A variable runs up to it from 0.
    bound: int = 0
    # False if no point has a `Number` with an `overflow`.
    may_overflow: bool = False
    # Greater than that of each operand.
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def is_variable(self) -> bool:
        return self.name in (BLOCK, THREAD, STEP)


class Number(NamedTuple):
    value: int
    # What it would be in integers without a limit.
    exact: int
    # The first int32 op on the way here whose result has wrapped, and that result.
    overflow: tuple[Formula, int] | None = None
    # False if a term that depends on the kernel's data has been left out of a sum.
    is_whole: bool = True


class Guard(NamedTuple):
    """The ops in `region` run where `condition` is not zero."""

    region: ir.Region
    condition: Formula
    is_loop: bool


# The value of each variable.
Point = Mapping[Formula, int]


def parts_of(formulas: Iterable[Formula]) -> list[Formula]:
    """All that `formulas` consist of, each after its operands."""
    pending = list(formulas)
    seen = set(pending)
    while pending:
        new = set(pending.pop().operands) - seen
        seen |= new
        pending += new
    return sorted(seen, key=lambda part: part.serial)


def evaluate(
    parts: Iterable[Formula], point: Point, missing: int | None = 0
) -> dict[Formula, Number | None]:
    """`parts` come from `parts_of`. None stands for a value that depends on the kernel's data.

    A variable that `point` lacks has the value `missing`.
    """
    numbers: dict[Formula, Number | None] = {}
    for part in parts:
        if part.operands:
            numbers[part] = _result(part, [numbers[operand] for operand in part.operands])
        else:
            value = part.number if part.name == CONSTANT else point.get(part, missing)
            numbers[part] = None if part.name == _UNKNOWN or value is None else Number(value, value)
    return numbers


def _result(formula: Formula, operands: list[Number | None]) -> Number | None:
    name = formula.name
    if name == _SELECT:
        return _selected(*operands)
    if name in (_ADD, _SUBTRACT) and any(operands):
        operands = [each or Number(0, 0, is_whole=False) for each in operands]
    known = [each for each in operands if each and (each.is_whole or name in _PASS_ON_A_WRAP)]
    if len(known) < len(operands):
        is_false = name == "arith.andi" and any(each.value == 0 for each in known)
        return Number(0, 0) if is_false else None
    result = _apply(formula, [each.value for each in known])
    if result is None:
        return None
    value = arithmetic.wrapped(result, formula.width)
    if name not in _PASS_ON_A_WRAP and formula.width > 1:
        return Number(value, value)
    if (exact := _apply(formula, [each.exact for each in known])) is None:
        return None
    if formula.width < _INDEX_BITS:
        return Number(value, arithmetic.wrapped(exact, formula.width))
    overflow = next((each.overflow for each in known if each.overflow), None)
    if not overflow and value != result and formula.width == _INDEX_BITS:
        overflow = formula, result
    return Number(value, exact, overflow, all(each.is_whole for each in known))


def _selected(condition: Number | None, *choices: Number | None) -> Number | None:
    if not condition:
        return None
    taken, meant = choices[not condition.value], choices[not condition.exact]
    return taken and meant and taken._replace(exact=meant.exact)


def computed(formula: Formula, operands: list[int]) -> int | None:
    """What one part makes of these numbers. None for a division by zero."""
    result = _apply(formula, operands)
    return None if result is None else arithmetic.wrapped(result, formula.width)


def _apply(formula: Formula, operands: list[int]) -> int | None:
    if formula.name in (_LESS, _EQUAL):
        return operands[0] < operands[1] if formula.name == _LESS else operands[0] == operands[1]
    assert formula.op is not None
    return arithmetic.unwrapped_result(formula.op, formula.name, operands)


def _constant(number: int) -> Formula:
    return Formula(CONSTANT, number=number, bound=abs(number))


def _combined(name: str, op: ir.Operation, width: int, *operands: Formula) -> Formula:
    bound, limit = _bound(name, operands), 1 << width - 1
    may_overflow = name in _PASS_ON_A_WRAP and (
        (width == _INDEX_BITS and bound >= limit) or any(each.may_overflow for each in operands)
    )
    return Formula(name, operands, op, width, 0, min(bound, limit), may_overflow)


def _bound(name: str, operands: tuple[Formula, ...]) -> int:
    first, last = operands[0].bound, operands[-1].bound
    if name in (_ADD, _SUBTRACT, "arith.ori", "arith.xori"):
        return first + last
    if name == _MULTIPLY:
        return first * last
    if name == "arith.shli":
        return first << min(last, 64)
    if name in ("arith.remsi", "arith.remui"):
        return last
    if name in _QUOTIENTS:
        return (
            -(-first // max(abs(operands[1].number), 1)) if operands[1].name == CONSTANT else first
        )
    return max(each.bound for each in operands)


class Formulas:
    """Those of one kernel, which share their parts."""

    def __init__(self, kernel: Kernel) -> None:
        self._root, self._launch = kernel.root, (kernel.grid, kernel.block, kernel.cluster)
        self._known: dict[ir.Value, Formula] = {}
        self._places: dict[tuple[str, int], Formula] = {}
        # By the loop's index.
        self._steps: dict[ir.Value, Formula] = {}

    def of(self, value: ir.Value, depth: int = 0) -> Formula:
        if (formula := self._known.get(value)) is None:
            if depth > _MAX_DEPTH:
                return Formula(_UNKNOWN)
            formula = self._known[value] = self._read(value, depth + 1) or Formula(_UNKNOWN)
        return formula

    def guards(self, op: ir.Operation) -> list[Guard]:
        """One for each branch and loop around `op`."""
        found = []
        for inner, outer in itertools.pairwise(ancestors(op)):
            if inner == self._root:
                break
            region = inner.block.region
            if outer.name == "scf.for":
                index, end = self.of(inner.block.arguments[0]), self.of(outer.operands[1])
                found.append(Guard(region, Formula(_LESS, (index, end), width=1), True))
            elif outer.name == "scf.while":
                found.append(Guard(region, Formula(_UNKNOWN), True))
            elif outer.name in BRANCHES:
                number = list(outer.regions).index(region)
                found += (Guard(region, each, False) for each in self._conditions(outer, number))
        return found

    def _conditions(self, branch: ir.Operation, region: int) -> list[Formula]:
        def equal(formula: Formula, number: int) -> Formula:
            return Formula(_EQUAL, (formula, _constant(number)), width=1)

        chooser = self.of(branch.operands[0])
        if branch.name == "scf.if":
            return [equal(chooser, 0) if region else chooser]
        # A switch has its default first.
        cases = [equal(chooser, case) for case in integers_attribute(branch, "cases")]
        return [cases[region - 1]] if region else [equal(case, 0) for case in cases]

    def _read(self, value: ir.Value, depth: int) -> Formula | None:
        if (op := producer(value)) is None:
            return self._of_argument(ir.BlockArgument(value), depth)
        name = op.name
        if name == "arith.constant":
            return None if (number := constant_value(value)) is None else _constant(number)
        if name == arithmetic.SHUFFLE:  # JAX broadcasts what a whole warp has in common.
            return self.of(op.operands[1], depth)
        if name.startswith("gpu."):
            return self._of_query(op)
        if not arithmetic.is_integer(value):
            return None
        if name == "scf.if":
            number = ir.OpResult(value).result_number
            ends = [yielded(region.blocks[0])[number] for region in op.regions]
            name, inputs = _SELECT, [op.operands[0], *ends]
        elif name == _SELECT or name in arithmetic.OPS:
            inputs = list(op.operands)
        else:
            return None
        operands = [self.of(each, depth) for each in inputs]
        return _combined(name, op, arithmetic.width_of(value), *operands)

    def _of_query(self, op: ir.Operation) -> Formula | None:
        grid, block, cluster = self._launch
        if "dimension" not in op.attributes or not (grid and block and cluster and all(cluster)):
            return None
        name, axis = op.name, axis_of(op)
        if name == arithmetic.THREAD_ID:
            return self._place(THREAD, axis, block[axis])
        if name not in arithmetic.BLOCK_IDS:
            size = arithmetic.size_query(name, grid[axis], block[axis], cluster[axis])
            return None if size is None else _constant(size)
        place = self._place(BLOCK, axis, grid[axis])
        if name == "gpu.block_id":
            return place
        part = "arith.divsi" if name == "gpu.cluster_id" else "arith.remsi"
        return _combined(part, op, 64, place, _constant(cluster[axis]))

    def _place(self, kind: str, axis: int, count: int) -> Formula:
        new = Formula(kind, number=axis, bound=count - 1) if count > 1 else _constant(0)
        return self._places.setdefault((kind, axis), new)

    def _of_argument(self, argument: ir.BlockArgument, depth: int) -> Formula | None:
        loop, number = argument.owner.owner.operation, argument.arg_number
        if loop.name != "scf.for":
            outside = outside_warp_map(argument)
            return None if outside == argument else self.of(outside, depth)
        width = arithmetic.width_of(argument)
        if number == 0:
            start, end, stride = (self.of(loop.operands[n], depth) for n in range(FOR_BOUNDS))
            least_stride = max(stride.number, 1) if stride.name == CONSTANT else 1
            span = end.bound + (-start.number if start.name == CONSTANT else start.bound)
            step = Formula(STEP, op=loop, bound=max(span - 1, 0) // least_stride)
            self._steps[argument] = step
            # In 64 bits, as the loop ends before its index could wrap.
            return _combined(_ADD, loop, 64, start, _combined(_MULTIPLY, loop, 64, step, stride))
        if not (counter := _counter_of(argument)):
            return None
        self._known[argument] = Formula(_UNKNOWN)  # In case its stride depends on it.
        total = self._total(argument, counter, depth)
        if total is None or counter.period is None:
            return total
        return _combined("arith.remsi", counter.op, width, total, _constant(counter.period))

    def _total(self, argument: ir.BlockArgument, counter: "_Counter", depth: int) -> Formula | None:
        """What a counter would be if it never returned to zero."""
        loop = argument.owner.owner.operation
        self.of(index := argument.owner.arguments[0], depth)
        start = self.of(loop.operands[FOR_BOUNDS + argument.arg_number - 1], depth)
        step, growth = self._steps.get(index), self.of(counter.stride, depth)
        if step is None or step in parts_of([growth]):
            return None
        if counter.period is not None and not _is_always_below(start, counter.period):
            return None
        times = step if counter.when is None else self._resets(argument.owner, counter.when, depth)
        if times is None:
            return None
        grown = _combined(_MULTIPLY, counter.op, 64, times, growth)
        return _combined(_ADD, counter.op, arithmetic.width_of(argument), start, grown)

    def _resets(self, body: ir.Block, condition: ir.Value, depth: int) -> Formula | None:
        """How often `condition` has held, if it is what returns another counter to zero."""
        for argument in list(body.arguments)[1:]:
            inner = _counter_of(argument)
            if inner and inner.period and inner.reset == condition:
                total = self._total(argument, inner, depth)
                period = _constant(inner.period)
                return total and _combined("arith.divsi", inner.op, 64, total, period)
        return None


def _is_always_below(formula: Formula, end: int) -> bool:
    """Whether it is a constant from 0 up to `end`."""
    number = evaluate(parts := parts_of([formula]), {})[formula]
    if not (number and number.is_whole) or any(part.is_variable for part in parts):
        return False
    return 0 <= number.value < end


class _Counter(NamedTuple):
    """A value that a loop adds `stride` to, by `op`. The indices of a pipeline's grid are such."""

    op: ir.Operation
    stride: ir.Value
    # The condition on which it grows; None if it does so at each step.
    when: ir.Value | None = None
    # At which it returns to zero, and the comparison with that.
    period: int | None = None
    reset: ir.Value | None = None


def _counter_of(argument: ir.BlockArgument) -> _Counter | None:
    carried = yielded(argument.owner)[argument.arg_number - 1]
    return _as_counter(carried, argument) if arithmetic.is_integer(argument) else None


def _as_counter(carried: ir.Value, argument: ir.Value) -> _Counter | None:
    if (op := producer(carried)) is None:
        return None
    if op.name == _ADD and argument in (terms := list(op.operands)):
        return _Counter(op, terms[1 - terms.index(argument)])
    if op.name != _SELECT:
        return None
    condition, if_true, if_false = op.operands
    if (always := constant_value(condition)) is not None:
        return _as_counter(if_true if always else if_false, argument)
    if if_false == argument:
        counter = _as_counter(if_true, argument)
        if not counter or counter.when is not None or counter.period is not None:
            return None
        return counter._replace(when=condition)
    test, counter = producer(condition), _as_counter(if_false, argument)
    if not (counter and counter.period is None and test and test.name == "arith.cmpi"):
        return None
    is_reset = integer_attribute(test, "predicate") == _IS_EQUAL and test.operands[0] == if_false
    counts_from_zero = (constant_value(if_true), constant_value(counter.stride)) == (0, 1)
    if not (is_reset and counts_from_zero and (period := constant_value(test.operands[1]))):
        return None
    return counter._replace(period=period, reset=condition)


@derived
def formulas_of(kernel: Kernel) -> Formulas:
    return Formulas(kernel)
