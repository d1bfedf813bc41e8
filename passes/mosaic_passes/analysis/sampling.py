"""Values that indices do take at an op, found by running the integer code that leads to it.

`integers` reasons about all of them, and this finds actual ones. It runs the first blocks and the
first steps of each loop. A condition that depends on the kernel's data may go either way, except
for `sure_samples`.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxlib.mlir import ir

from mosaic_passes.analysis.arithmetic import (
    BLOCK_IDS,
    OPS,
    SHUFFLE,
    THREAD_ID,
    block_query,
    is_integer,
    size_query,
    unwrapped_result,
    width_of,
    wrapped,
)
from mosaic_passes.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel, axis_of
from mosaic_passes.ir.ops import (
    BRANCHES,
    ancestors,
    constant_value,
    in_order,
    integers_attribute,
    owner,
    producer,
)
from mosaic_passes.ir.vectors import FOR_BOUNDS

# None stands for a value that depends on the kernel's data.
Sample = tuple[int | None, ...]
_Option = TypeVar("_Option")

_PLACES_PER_AXIS, _STEPS_PER_LOOP, _STEPS_OF_UNKNOWN_LOOP = 32, 256, 4
# A long loop must not hide the next block, nor a kernel of many copies take minutes.
_OPS_PER_PLACE, _OPS_PER_RUN, _OPS_PER_KERNEL = 5_000, 50_000, 200_000
_PLACES = (THREAD_ID, *BLOCK_IDS)
_BLOCK_X = False, 0


class _OutOfBudget(Exception):
    pass


@dataclasses.dataclass
class _Spent:
    ops: int = 0


@derived
def _spent_on(kernel: Kernel) -> _Spent:
    return _Spent()


class _Step(NamedTuple):
    """What is read of an op, since the bindings are slow."""

    op: ir.Operation
    name: str
    operands: list[ir.Value]
    results: list[ir.Value]
    has_regions: bool
    is_target: bool


def samples(kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value]) -> Iterator[Sample]:
    """What `values` are each time that `op` runs. If it skips some times, the last is all None."""
    run = _Run(kernel, op, values)
    yield from run.on(_each_warp(kernel))
    if not run.is_whole:
        yield (None,) * len(values)


def sure_samples(kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value]) -> Iterator[Sample]:
    """At times that `op` runs whatever the data. The last block and step are among them."""
    return _Run(kernel, op, values, only_sure=True).on(_each_warp(kernel))


def samples_in_block(
    kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value], block: int
) -> list[Sample]:
    """In the blocks of this index along x."""
    return list(_Run(kernel, op, values).on(_each_warp(kernel), range(block, block + 1)))


def depend_on_block(kernel: Kernel, values: Sequence[ir.Value]) -> bool:
    """Whether its index along x has a part in them."""
    return _BLOCK_X in _ops_needed(kernel, kernel.root, values)[1]


def _each_warp(kernel: Kernel) -> range:
    return range(0, (kernel.block or (WARPGROUP_THREADS,))[0], WARP_THREADS)


@derived
def values_taken(kernel: Kernel, value: ir.Value) -> set[int | None]:
    """Of an op's result. That is mostly computed outside the loops and conditions that use it."""
    if (constant := constant_value(value)) is not None:
        return {constant}
    return {number for [number] in samples(kernel, owner(value), [value])}


def warpgroups_running(kernel: Kernel, op: ir.Operation) -> list[int]:
    def is_seen_in(first: int) -> bool:
        return next(_Run(kernel, op, ()).on(range(first, first + 1)), None) is not None

    return [n for n in range(kernel.warpgroups or 1) if is_seen_in(n * WARPGROUP_THREADS)]


def _place_of(op: ir.Operation) -> tuple[bool, int]:
    """Whether a query is about the thread and not the block, and along which axis."""
    return op.name == THREAD_ID, axis_of(op)


def _ops_needed(
    kernel: Kernel, target: ir.Operation, values: Sequence[ir.Value]
) -> tuple[set[ir.Operation], list[tuple[bool, int]]]:
    """Those that decide `values`, or whether `target` runs, and the places that they ask for."""
    needed: set[ir.Operation] = set()
    pending, seen = list(values), set(values)

    def need(op: ir.Operation) -> None:
        for outer in itertools.takewhile(lambda o: o != kernel.root, ancestors(op)):
            if outer in needed:
                return
            needed.add(outer)
            ends = (end for region in outer.regions for end in _terminators(region))
            inputs = {v for each in (outer, *ends) for v in each.operands if is_integer(v)} - seen
            seen.update(inputs)
            pending.extend(inputs)

    need(target)
    while pending:
        if op := producer(pending.pop()):
            need(op)
    return needed, sorted({_place_of(op) for op in needed if op.name in _PLACES})


def _terminators(region: ir.Region) -> list[ir.Operation]:
    ends = (
        block.operations[len(block.operations) - 1].operation
        for block in region
        if block.operations
    )
    return [end for end in ends if end.name.startswith("scf.")]


class _Run:
    def __init__(
        self, kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value], only_sure: bool = False
    ) -> None:
        self._kernel, self._target, self._wanted, self._only_sure = kernel, op, values, only_sure
        self._needed, self._places = _ops_needed(kernel, op, values)
        self._launch, self._spent = (kernel.grid, kernel.block, kernel.cluster), _spent_on(kernel)
        self._last_op = 0
        # Whether no block, and no step of a loop, has been left out.
        self.is_whole = bool(kernel.grid)
        self._values: dict[ir.Value, int | None] = {}
        self._place: dict[tuple[bool, int], int] = {}
        self._steps: dict[ir.Block, list[_Step]] = {}

    def on(self, threads: range, blocks: range | None = None) -> Iterator[Sample]:
        """In these threads and blocks along x; by default in each block."""
        grid, block = (sizes or (1, 1, 1) for sizes in (self._kernel.grid, self._kernel.block))
        along_x = blocks or range(grid[0]), threads
        options = [
            range((block if is_thread else grid)[axis]) if axis else along_x[is_thread]
            for is_thread, axis in self._places
        ]
        self.is_whole &= all(len(each) <= _PLACES_PER_AXIS for each in options)
        spent = self._spent
        end = spent.ops + (_OPS_PER_RUN if spent.ops < _OPS_PER_KERNEL else _OPS_PER_PLACE)
        # The thread varies fastest, so that a large grid hides no warp.
        for chosen in itertools.product(*(self._some(each, _PLACES_PER_AXIS) for each in options)):
            self._place, self._values = dict(zip(self._places, chosen, strict=True)), {}
            self._last_op = min(end, spent.ops + _OPS_PER_PLACE)
            try:
                yield from self._region(self._kernel.root.regions[0])
            except _OutOfBudget:
                self.is_whole = False
                if spent.ops > end:
                    return

    def _some(self, options: Sequence[_Option], most: int) -> Sequence[_Option]:
        """The last comes first, lest the budget end before it."""
        if self._only_sure:
            return [*options[-1:], *options[:-1][: most - 1]]
        return options[:most]

    def _guessed(self, run: Iterator[Sample], is_guess: bool) -> Iterator[Sample]:
        """`is_guess` says that the data decides whether `run` happens."""
        return (sample for sample in run if not (is_guess and self._only_sure))

    def _get(self, value: ir.Value) -> int | None:
        """The canonicalizer hoists constants out of the kernel."""
        return self._values[value] if value in self._values else constant_value(value)

    def _set(self, values: Sequence[ir.Value], numbers: Sequence[int | None] | None) -> None:
        self._values.update(zip(values, numbers or itertools.repeat(None), strict=False))

    def _ended_with(self, region: ir.Region) -> list[int | None]:
        return [self._get(value) for end in _terminators(region) for value in end.operands]

    def _region(self, region: ir.Region, *arguments: int | None) -> Iterator[Sample]:
        for block in region:
            self._set(list(block.arguments), arguments)
            for step in self._steps_of(block):
                self._spent.ops += 1
                if self._spent.ops > self._last_op:
                    raise _OutOfBudget
                operands = list(map(self._get, step.operands))
                if step.has_regions:
                    yield from self._control(step.op, operands)
                else:
                    self._set(step.results, [self._result(step, operands)])
                if step.is_target:
                    yield tuple(map(self._get, self._wanted))

    def _steps_of(self, block: ir.Block) -> list[_Step]:
        if block not in self._steps:
            # A walk through the block for each op would take quadratic time.
            ops = (op for op in self._needed if op.parent is not None and op.block == block)
            self._steps[block] = [
                _Step(
                    op, op.name, [*op.operands], [*op.results], bool(op.regions), op == self._target
                )
                for op in sorted(ops, key=in_order)
            ]
        return self._steps[block]

    def _control(self, op: ir.Operation, operands: list[int | None]) -> Iterator[Sample]:
        self._set(list(op.results), None)
        if op.name == "scf.for":
            yield from self._for(op, operands)
        elif op.name == "scf.while":
            yield from self._while(op, operands)
        elif op.name in BRANCHES and operands[0] is not None:
            cases = integers_attribute(op, "cases")
            # A switch has its default first.
            taken = (
                not operands[0]
                if op.name == "scf.if"
                else [*cases, operands[0]].index(operands[0]) + 1
            )
            region = op.regions[taken % len(op.regions)]
            yield from self._region(region)
            self._set(list(op.results), self._ended_with(region))
        else:
            for region in op.regions:
                yield from self._guessed(self._region(region, *operands), op.name in BRANCHES)

    def _for(self, op: ir.Operation, operands: list[int | None]) -> Iterator[Sample]:
        (start, end, step), carried = operands[:FOR_BOUNDS], operands[FOR_BOUNDS:]
        steps: Sequence[int | None] = [None] * _STEPS_OF_UNKNOWN_LOOP
        if start is not None and step:
            steps = range(start, start + len(steps) * step if end is None else end, step)
        is_guess, keeps_order = None in (start, end, step), any(map(is_integer, op.results))
        for index in steps[:_STEPS_PER_LOOP] if keeps_order else self._some(steps, _STEPS_PER_LOOP):
            yield from self._guessed(self._region(op.regions[0], index, *carried), is_guess)
            carried = self._ended_with(op.regions[0])
        if not is_guess and len(steps) <= _STEPS_PER_LOOP:
            self._set(list(op.results), carried)
        else:
            self.is_whole = False

    def _while(self, op: ir.Operation, carried: list[int | None]) -> Iterator[Sample]:
        (before, after), guesses = op.regions, 0
        for _ in range(_STEPS_PER_LOOP):
            yield from self._guessed(self._region(before, *carried), guesses > 0)
            goes_on, *passed = self._ended_with(before)
            guesses += goes_on is None
            if goes_on == 0 or guesses > _STEPS_OF_UNKNOWN_LOOP:
                break
            yield from self._guessed(self._region(after, *passed), guesses > 0)
            carried = self._ended_with(after)
        if goes_on == 0 and not guesses:
            self._set(list(op.results), passed)
        else:
            self.is_whole = False

    def _result(self, step: _Step, operands: list[int | None]) -> int | None:
        op, name = step.op, step.name
        if name == "arith.constant":
            return constant_value(op.result)
        if name.startswith("gpu."):
            return self._launch_query(op)
        if name == SHUFFLE:  # JAX broadcasts what a whole warp has in common.
            return operands[1]
        if name == "arith.select":
            return None if operands[0] is None else operands[1 if operands[0] else 2]
        known = [number for number in operands if number is not None]
        if name == "arith.andi" and 0 in known:
            return 0
        if len(known) < len(operands) or name not in OPS or not is_integer(step.results[0]):
            return None
        result = unwrapped_result(op, name, known)
        return None if result is None else wrapped(result, width_of(step.results[0]))

    def _launch_query(self, op: ir.Operation) -> int | None:
        grid, threads, clusters = self._launch
        if "dimension" not in op.attributes or not (grid and threads and clusters):
            return None
        name, axis = op.name, axis_of(op)
        if name == THREAD_ID:
            return self._place.get((True, axis))
        if name in BLOCK_IDS:
            return block_query(name, self._place.get((False, axis), 0), clusters[axis])
        return size_query(name, grid[axis], threads[axis], clusters[axis])
