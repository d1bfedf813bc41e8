"""Turns a stretch into one step, which makes far fewer calls of NumPy than its instructions do.

It uses the instructions' own formulas. Copies and constants cost nothing, and values that only the
stretch uses never reach a register. Like instructions that do not depend on one another, such as
those for the elements of a tile, become one call on all their operands.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mosaic_sim.engine.remembering import Memo
from mosaic_sim.machine.masks import WARPGROUP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Formula, Step
from mosaic_sim.ops.operands import getter, joined, merged
from mosaic_sim.ptx.operand_parser import bytes_of
from mosaic_sim.ptx.syntax import Immediate, Module, Operand, Register
from mosaic_sim.ptx.types import DTYPES, Array

# With fewer, joining the operands costs more than it saves.
_FEWEST_TOGETHER = 4
# Registers. A stretch with more works on data, which does not repeat.
_MOST_REMEMBERED = 24
_DType = np.dtype[Any]


@dataclasses.dataclass(eq=False)
class _Value:
    """What a register holds at the start, a constant, or the result of a formula."""

    slot: int | None = None
    constant: Array | None = None
    formula: Formula | None = None
    sources: Sequence["_Value"] = ()
    # Unknown for a register.
    dtype: _DType | None = None
    # The length of the longest chain of formulas that leads to it.
    depth: int = 0


def fused(module: Module, stretch: range, formulas: Sequence[Formula], memo: Memo) -> Step:
    """`formulas` are those of the stretch's instructions, in order."""
    initial: dict[int, _Value] = {}
    latest: dict[int, _Value] = {}

    def value_of(operand: Operand, type_: str) -> _Value:
        if isinstance(operand, Immediate):
            return _constant(np.frombuffer(bytes_of(operand, type_) * WARPGROUP, DTYPES[type_]))
        assert isinstance(operand, Register)
        return latest.get(operand.slot) or initial.setdefault(operand.slot, _Value(operand.slot))

    for formula in formulas:
        target, _ = formula.target
        assert isinstance(target, Register)
        latest[target.slot] = _applied(formula, [value_of(*each) for each in formula.sources])

    inside = collections.Counter(s for pc in stretch for s in module.instructions[pc].registers())
    results = {
        slot: value
        for slot, value in latest.items()
        if slot in initial or inside[slot] < module.mentions[slot]
    }
    step = _Plan(initial, results).step()
    # A copy has to stay the same array, for the check of wgmma's registers.
    has_copies = any(value.slot is not None for value in results.values())
    if (
        not results
        or len(initial) + len(results) > _MOST_REMEMBERED
        or (has_copies and _has_wgmma(module))
    ):
        return step
    return memo.remembering(step, list(initial), list(results))


@functools.lru_cache(maxsize=1)
def _has_wgmma(module: Module) -> bool:
    return any(each.opcode.startswith("wgmma") for each in module.instructions)


def _constant(values: Array) -> _Value:
    return _Value(constant=values, dtype=values.dtype)


def _applied(formula: Formula, sources: list[_Value]) -> _Value:
    if formula.function is None:
        return sources[0]
    # A trial gives the dtype of the result, and from constants the result itself.
    trial = formula.function(
        *[
            np.zeros(WARPGROUP, dtype) if source.constant is None else source.constant.view(dtype)
            for source, dtype in zip(sources, _dtypes_of(formula), strict=True)
        ]
    )
    if all(source.constant is not None for source in sources):
        return _constant(trial)
    depth = 1 + max(source.depth for source in sources)
    return _Value(formula=formula, sources=sources, dtype=trial.dtype, depth=depth)


def _dtypes_of(formula: Formula) -> list[_DType]:
    return [DTYPES[type_] for _, type_ in formula.sources]


class _Group(NamedTuple):
    """Values that one call computes."""

    members: list[_Value]
    # The place of the array that has them all.
    place: int


class _Plan:
    """Calls that each put one array, or its rows, into a list of places.

    That starts with the registers. It ends with the constants, whose places are negative.
    """

    def __init__(self, initial: dict[int, _Value], results: dict[int, _Value]) -> None:
        self._slots = list(initial)
        self._places: dict[Hashable, int] = {value: i for i, value in enumerate(initial.values())}
        self._end = len(initial)
        self._constants: list[Array] = []
        self._calls: list[tuple[int | slice, Callable[..., Any], Callable[[Any], Any]]] = []
        self._groups: dict[_Value, _Group] = {}
        for values in _in_groups(list(results.values())):
            self._compute(values)
        self._results = [(slot, self._place_of(value)) for slot, value in results.items()]

    def step(self) -> Step:
        calls, results, read = self._calls, self._results, getter(self._slots)
        rest: list[Any] = [None] * (self._end - len(self._slots)) + self._constants[::-1]

        def run(t: Threads) -> None:
            registers, mask = t.registers, t.mask
            places = [*read(registers), *rest]
            for target, function, sources in calls:
                places[target] = function(*sources(places))
            if mask.is_full:
                for slot, place in results:
                    registers[slot] = places[place]
            else:
                for slot, place in results:
                    registers[slot] = merged(mask, places[place], registers[slot])

        return run

    def _compute(self, values: list[_Value]) -> None:
        """They are the results of like formulas."""
        formula = values[0].formula
        assert formula is not None
        assert formula.function is not None
        dtypes = _dtypes_of(formula)
        if len(values) < _FEWEST_TOGETHER:
            for value in values:
                sources = list(map(self._typed, value.sources, dtypes))
                self._places[value] = self._call(formula.function, sources)
            return
        operands = map(list, zip(*(value.sources for value in values), strict=True))
        sources = list(map(self._joined, operands, dtypes))
        group = _Group(values, self._call(formula.function, sources))
        self._groups.update(dict.fromkeys(values, group))

    def _joined(self, values: list[_Value], dtype: _DType) -> int:
        if all(value.constant is not None for value in values):
            return self._add_constant(joined([value.constant for value in values], dtype))
        group = self._groups.get(values[0])
        if group is None or any(self._groups.get(value) is not group for value in values):
            places = [self._place_of(value) for value in values]
            return self._call(lambda *rows: joined(rows, dtype), places)
        if values == group.members:
            return self._call(operator.methodcaller("view", dtype), [group.place])
        order = np.array([group.members.index(value) for value in values])
        return self._call(functools.partial(_some_rows, order, dtype), [group.place])

    def _typed(self, value: _Value, dtype: _DType) -> int:
        if value.constant is not None:
            return self._add_constant(value.constant.view(dtype))
        if value.dtype is dtype:
            return self._place_of(value)
        if (value, dtype) not in self._places:
            view = operator.methodcaller("view", dtype)
            self._places[value, dtype] = self._call(view, [self._place_of(value)])
        return self._places[value, dtype]

    def _place_of(self, value: _Value) -> int:
        if value.constant is not None:
            return self._add_constant(value.constant)
        if value not in self._places:
            members, place = self._groups[value]
            rows = range(self._end, self._end + len(members))
            self._calls.append((slice(rows.start, rows.stop), _rows, getter([place])))
            self._places.update(zip(members, rows, strict=True))
            self._end = rows.stop
        return self._places[value]

    def _call(self, function: Callable[..., Array], sources: list[int]) -> int:
        self._calls.append((self._end, function, getter(sources)))
        self._end += 1
        return self._end - 1

    def _add_constant(self, values: Array) -> int:
        self._constants.append(values)
        return -len(self._constants)


def _in_groups(results: list[_Value]) -> list[list[_Value]]:
    """All that has to be computed, in an order that will do. Each group is of like formulas."""
    needed, unvisited = {}, list(results)
    for value in unvisited:
        if value.formula and value not in needed:
            needed[value] = value.depth, value.formula.form
            unvisited += value.sources
    groups = collections.defaultdict(list)
    for value, key in needed.items():
        groups[key].append(value)
    return sorted(groups.values(), key=lambda group: group[0].depth)


def _rows(values: Array) -> Array:
    return values.reshape(-1, WARPGROUP)


def _some_rows(order: Array, dtype: _DType, values: Array) -> Array:
    return _rows(values).take(order, axis=0).view(dtype).ravel()
