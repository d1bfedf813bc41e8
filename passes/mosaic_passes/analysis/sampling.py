"""Values that indices do take at an op, found by running the integer code that leads to it.

`integers` reasons about all of them, and this finds actual ones. It runs the first blocks and the
first steps of each loop. A condition that depends on the kernel's data may go either way, except
for `sure_samples`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxlib.mlir import ir

from mosaic_passes.analysis.arithmetic import (
    BLOCK_IDS,
    OPS,
    SHUFFLE,
    THREAD_ID,
    block_query,
    function_of,
    is_integer,
    size_query,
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
# Python's stack ends long before an unrolled loop does.
_MAX_DEPTH = 100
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
    """What is read of an op, since the bindings are slow. Values are numbered slots."""

    name: str
    operands: list[int]
    results: list[int]
    # Of the first result, from the operands. None for an op with regions.
    compute: Callable[..., int | None] | None
    is_target: bool
    regions: list[ir.Region]
    cases: list[int]
    has_integer_results: bool


class _Block(NamedTuple):
    arguments: list[int]
    steps: list[_Step]
    # The operands of its terminator.
    ends: list[int]


def samples(kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value]) -> Iterator[Sample]:
    """What `values` are each time that `op` runs. If it skips some times, the last is all None."""
    run = _Run(kernel, op, values)
    yield from run.on(_each_warp(kernel))
    if not run.is_whole:
        yield (None,) * len(values)


def sure_samples(kernel: Kernel, op: ir.Operation, values: Sequence[ir.Value]) -> Iterator[Sample]:
    """At times that `op` runs whatever the data. The last block and step are among them."""
    return _Run(kernel, op, values, only_sure=True).on(_each_warp(kernel))


def always_holds(
    kernel: Kernel, op: ir.Operation, value: ir.Value, holds: Callable[[int | None], bool]
) -> bool:
    """Whether it has been seen to, at each time that `op` runs."""
    run = _Run(kernel, op, [value])
    return all(run.is_whole and holds(at) for [at] in run.on(_each_warp(kernel))) and run.is_whole


def is_up_to_data(kernel: Kernel, op: ir.Operation) -> bool:
    """True only if the data decides whether `op` runs. That is far cheaper to tell than to run."""
    _, *around = ancestors(op)
    conditions = (outer.operands[0] for outer in around if outer.name in BRANCHES)
    return any(_is_data(condition, _known_as_data(kernel)) for condition in conditions)


@derived
def _known_as_data(kernel: Kernel) -> dict[ir.Value, bool]:
    return {}


def _is_data(value: ir.Value, known: dict[ir.Value, bool], depth: int = 0) -> bool:
    """True only if each of its samples is None."""
    if (found := known.get(value)) is not None or depth > _MAX_DEPTH:
        return bool(found)
    name, inputs = (op.name, list(op.operands)) if (op := producer(value)) else ("", [])
    each = (_is_data(operand, known, depth + 1) for operand in inputs)
    if name in ("arith.select", *BRANCHES):
        found = next(each) or (name == "arith.select" and all(each))
    elif name == "arith.andi" and not any(map(constant_value, inputs)):
        found = all(each)  # A zero on either side decides it.
    else:
        found = any(each) if name in OPS else name == "memref.load"
    known[value] = found
    return found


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

    def need(op: ir.Operation | None) -> None:
        while op is not None and op not in needed and op != kernel.root:
            needed.add(op)
            ends = (end for region in op.regions for end in _terminators(region))
            inputs = {v for each in (op, *ends) for v in each.operands if is_integer(v)} - seen
            seen.update(inputs)
            pending.extend(inputs)
            op = op.parent

    need(target)
    while pending:
        need(producer(pending.pop()))
    return needed, sorted({_place_of(op) for op in needed if op.name in _PLACES})


@functools.cmp_to_key
def _in_block_order(first: ir.Operation, second: ir.Operation) -> int:
    return -1 if first.is_before_in_block(second) else 1


def _terminators(region: ir.Region) -> list[ir.Operation]:
    # Finding the last op takes a walk through its block, and the kernel's own is long.
    if not region.owner.operation.name.startswith("scf."):
        return []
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
        self._kernel, self._target, self._only_sure = kernel, op, only_sure
        needed, self._places = _ops_needed(kernel, op, values)
        # A walk through the blocks for each op would take quadratic time.
        self._needed: dict[ir.Block, list[ir.Operation]] = collections.defaultdict(list)
        for each in needed:
            if each.parent is not None:
                self._needed[each.block].append(each)
        self._launch, self._spent = (kernel.grid, kernel.block, kernel.cluster), _spent_on(kernel)
        self._last_op = 0
        # Whether no block, and no step of a loop, has been left out.
        self.is_whole = bool(kernel.grid)
        self._slots: dict[ir.Value, int] = {}
        self._values: list[int | None] = []
        self._wanted = self._slots_of(values)
        self._place: dict[tuple[bool, int], int] = {}
        # A region hashes by the identity of its wrapper, so each is fetched once.
        self._body = kernel.root.regions[0]
        self._blocks: dict[ir.Region, list[_Block]] = {}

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
            self._place = dict(zip(self._places, chosen, strict=True))
            self._last_op = min(end, spent.ops + _OPS_PER_PLACE)
            try:
                yield from self._region(self._body)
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
        return iter(()) if is_guess and self._only_sure else run

    def _slots_of(self, values: Iterable[ir.Value]) -> list[int]:
        """Constants are there from the start. The canonicalizer hoists them out of the kernel."""
        slots = []
        for value in values:
            if (slot := self._slots.setdefault(value, len(self._values))) == len(self._values):
                self._values.append(constant_value(value))
            slots.append(slot)
        return slots

    def _set(self, slots: Sequence[int], numbers: Sequence[int | None]) -> None:
        for slot, number in zip(slots, numbers or itertools.repeat(None), strict=False):
            self._values[slot] = number

    def _ended_with(self, region: ir.Region) -> list[int | None]:
        return [self._values[slot] for block in self._blocks_of(region) for slot in block.ends]

    def _region(self, region: ir.Region, *arguments: int | None) -> Iterator[Sample]:
        values, spent = self._values, self._spent
        for block in self._blocks_of(region):
            self._set(block.arguments, arguments)
            for step in block.steps:
                spent.ops += 1
                if spent.ops > self._last_op:
                    raise _OutOfBudget
                operands = [values[slot] for slot in step.operands]
                if step.regions:
                    yield from self._control(step, operands)
                elif step.compute:
                    values[step.results[0]] = step.compute(*operands)
                if step.is_target:
                    yield tuple([values[slot] for slot in self._wanted])

    def _blocks_of(self, region: ir.Region) -> list[_Block]:
        if (blocks := self._blocks.get(region)) is None:
            blocks = self._blocks[region] = []
            ends = {end.block: self._slots_of(end.operands) for end in _terminators(region)}
            for block in region:
                ops = self._needed[block]
                ops = [op for op in ops if op.name != "arith.constant" or op == self._target]
                steps = list(map(self._step, sorted(ops, key=_in_block_order)))
                blocks.append(_Block(self._slots_of(block.arguments), steps, ends.get(block, [])))
        return blocks

    def _step(self, op: ir.Operation) -> _Step:
        name, regions, results = op.name, list(op.regions), list(op.results)
        return _Step(
            name,
            self._slots_of(op.operands),
            self._slots_of(results),
            self._computation(op, name) if results and not regions else None,
            op == self._target,
            regions,
            integers_attribute(op, "cases") if regions else [],
            bool(regions) and any(map(is_integer, results)),
        )

    def _control(self, step: _Step, operands: list[int | None]) -> Iterator[Sample]:
        self._set(step.results, ())
        if step.name == "scf.for":
            yield from self._for(step, operands)
        elif step.name == "scf.while":
            yield from self._while(step, operands)
        elif step.name in BRANCHES and operands[0] is not None:
            # A switch has its default first.
            taken = (
                not operands[0]
                if step.name == "scf.if"
                else [*step.cases, operands[0]].index(operands[0]) + 1
            )
            region = step.regions[taken % len(step.regions)]
            yield from self._region(region)
            self._set(step.results, self._ended_with(region))
        else:
            for region in step.regions:
                yield from self._guessed(self._region(region, *operands), step.name in BRANCHES)

    def _for(self, loop: _Step, operands: list[int | None]) -> Iterator[Sample]:
        (start, end, step), carried = operands[:FOR_BOUNDS], operands[FOR_BOUNDS:]
        steps: Sequence[int | None] = [None] * _STEPS_OF_UNKNOWN_LOOP
        if start is not None and step:
            steps = range(start, start + len(steps) * step if end is None else end, step)
        is_guess, keeps_order = None in (start, end, step), loop.has_integer_results
        for index in steps[:_STEPS_PER_LOOP] if keeps_order else self._some(steps, _STEPS_PER_LOOP):
            yield from self._guessed(self._region(loop.regions[0], index, *carried), is_guess)
            carried = self._ended_with(loop.regions[0])
        if not is_guess and len(steps) <= _STEPS_PER_LOOP:
            self._set(loop.results, carried)
        else:
            self.is_whole = False

    def _while(self, loop: _Step, carried: list[int | None]) -> Iterator[Sample]:
        (before, after), guesses = loop.regions, 0
        for _ in range(_STEPS_PER_LOOP):
            yield from self._region(before, *carried)
            goes_on, *passed = self._ended_with(before)
            guesses += goes_on is None
            if goes_on == 0 or guesses > (0 if self._only_sure else _STEPS_OF_UNKNOWN_LOOP):
                break
            yield from self._region(after, *passed)
            carried = self._ended_with(after)
        if goes_on == 0 and not guesses:
            self._set(loop.results, passed)
        else:
            self.is_whole = False

    def _computation(self, op: ir.Operation, name: str) -> Callable[..., int | None] | None:
        """None if the result stays as its slot begins: a constant, or unknown."""
        if name.startswith("gpu."):
            return self._launch_query(op)
        if name == SHUFFLE:  # JAX broadcasts what a whole warp has in common.
            return lambda *operands: operands[1]
        if name == "arith.select":
            return lambda condition, x, y: None if condition is None else x if condition else y
        if name not in OPS or not is_integer(op.results[0]):
            return None
        function, width = function_of(op, name), width_of(op.results[0])

        def compute(*operands: int | None) -> int | None:
            if None in operands:
                return 0 if name == "arith.andi" and 0 in operands else None
            try:
                return wrapped(function(*operands), width)
            except ZeroDivisionError:
                return None

        return compute

    def _launch_query(self, op: ir.Operation) -> Callable[..., int | None] | None:
        grid, threads, clusters = self._launch
        if "dimension" not in op.attributes or not (grid and threads and clusters):
            return None
        name, axis = op.name, axis_of(op)
        if name == THREAD_ID:
            return lambda: self._place.get((True, axis))
        if name in BLOCK_IDS:
            return lambda: block_query(name, self._place.get((False, axis), 0), clusters[axis])
        return lambda: size_query(name, grid[axis], threads[axis], clusters[axis])
