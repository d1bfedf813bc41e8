"""Which elements of a padded value each thread holds, and which of those are padding."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, vector

from mosaic_passes.ir.layouts import Replicated, TiledLayout
from mosaic_passes.ir.ops import element_bits
from mosaic_passes.ir.vectors import bits_of
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.emit import Index, i32
from mosaic_passes.rewrites.fit.axes import Padding

# The dimensions and positions at which only some threads have an element.
Checks = tuple[tuple[int, int], ...]


class Run(NamedTuple):
    """Adjacent elements of one register."""

    register: int
    first: int
    # In thread 0.
    position: tuple[int, ...]


class Place(NamedTuple):
    """The author's index is the sum of these. The constants are zero if padding is interleaved."""

    own: list[Index]
    constant: list[int]

    @property
    def indices(self) -> list[Index]:
        return [own + constant for own, constant in zip(self.own, self.constant, strict=True)]


class Held(NamedTuple):
    """A run of the author's elements, as an integer or a register of them."""

    part: ir.Value
    place: Place


class Turn(NamedTuple):
    """One run, or two of a row that the threads of odd rows take in the other order."""

    runs: Sequence[Run]
    places: Sequence[Place]
    is_odd: ir.Value | None = None

    def exchanged(self, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """From the order of the runs to that of the places, or back."""
        if self.is_odd is None:
            return values
        return [arith.select(self.is_odd, *pair) for pair in (values[::-1], values)]


class Placement:
    def __init__(
        self, paddings: Sequence[Padding], layout: TiledLayout, window: Sequence[range] = ()
    ) -> None:
        """With a `window`, only the author's elements in it count, and are numbered from it."""
        self._paddings = paddings
        self._windows = {d: part for d, part in enumerate(window) if len(part) < paddings[d].size}
        dims = layout.tiled_dims([padding.padded for padding in paddings])
        self.vector_dim, _, self.vector_length = dims[layout.vector_dim]
        taken = {*layout.warp_dims, *layout.lane_dims, layout.vector_dim}
        self._register_dims = [d for i, d in enumerate(dims, -len(dims)) if i not in taken]
        self.register_count = math.prod(size for *_, size in self._register_dims)
        # The dimension, stride and size that a thread's number indexes, and its divisor.
        self.thread_dims: list[tuple[int, int, int, int]] = []
        self._replicas: list[tuple[int, int]] = []
        divisor = 1
        for dim in reversed((*layout.warp_dims, *layout.lane_dims)):
            if isinstance(dim, Replicated):
                self._replicas.append((dim.times, divisor))
                divisor *= dim.times
            else:
                self.thread_dims.append((*dims[dim], divisor))
                divisor *= dims[dim][2]
        # Along each dimension: every offset that some thread has.
        self.reach = [{0} for _ in paddings]
        for dim, stride, size, _ in self.thread_dims:
            self.reach[dim] = {at + i * stride for at in self.reach[dim] for i in range(size)}

    def held(self, whole: ir.Value, length: int, once: bool, stagger: int = 0) -> Iterator[Held]:
        """What the caller emits for a run is executed by its holders, or `once`, by one of them.

        `whole` is an argument of a `custom_primitive`.
        """
        element = whole.type.element_type
        types = [ir.VectorType.get([self.vector_length], element)] * self.register_count
        registers = builtin.UnrealizedConversionCastOp(types, [whole]).results

        def part_of(run: Run) -> ir.Value:
            part = as_elements(registers[run.register], emit.integer(element.width))
            return part if length > 1 else llvm.extractelement(part, i32(run.first))

        own = emit.thread_in_warpgroup()
        # The addresses of all of a value's windows would otherwise be live at once.
        offsets = self.offsets(thread := Index(emit.in_place(own) if self._windows else own))
        with emit.when(self._is_first_holder(thread) if once else None):
            for checks, runs in self.runs(length).items():
                with emit.when(self.condition(offsets, checks)):
                    for turn in self.turns(offsets, runs, stagger):
                        parts = turn.exchanged(list(map(part_of, turn.runs)))
                        yield from map(Held, parts, turn.places)

    def turns(self, offsets: list[Index], runs: Sequence[Run], stagger: int) -> Iterator[Turn]:
        """Runs that lie `stagger` columns apart are paired, unless that is 0."""
        left = {run.position: run for run in runs}
        for run in (run for run in runs if left.pop(run.position, None)):
            *rows, column = run.position
            is_first = stagger and not column // stagger % 2
            partner = left.pop((*rows, column + stagger), None) if is_first else None
            if partner is None:
                yield Turn([run], [self._place(offsets, run.position)])
                continue
            *others, own = offsets
            columns = (own + (others[-1] + turn) % 2 * stagger for turn in range(2))
            places = [self._place([*others, each], run.position) for each in columns]
            yield Turn([run, partner], places, ((others[-1] + 1) % 2).is_below(1))

    def _place(self, offsets: list[Index], position: Sequence[int]) -> Place:
        if any(padding.interleave for padding in self._paddings):
            places = enumerate(zip(offsets, position, strict=True))
            own = [self._number(dim, offset + start) for dim, (offset, start) in places]
            return Place(own, [0] * len(position))
        starts = (self._windows.get(dim, range(0)).start for dim in range(len(position)))
        return Place(offsets, list(map(operator.sub, position, starts)))

    def _number(self, dim: int, position: Index) -> Index:
        element = self._paddings[dim].element(position)
        return element + -self._windows[dim].start if dim in self._windows else element

    def _counts(self, dim: int, position: int) -> bool:
        padding = self._paddings[dim]
        is_inside = dim not in self._windows or padding.element(position) in self._windows[dim]
        return is_inside and padding.rank(position) < padding.limit

    def offsets(self, thread: Index) -> list[Index]:
        """Emits how far the elements of `thread` lie from those of thread 0."""
        offsets = [Index(i32(0))] * len(self._paddings)
        for dim, stride, size, divisor in self.thread_dims:
            offsets[dim] += thread // divisor % size * stride
        return offsets

    def _is_first_holder(self, thread: Index) -> ir.Value | None:
        """Emits a condition that picks one of the threads that hold the same elements."""
        return _all([(thread // divisor % times).is_below(1) for times, divisor in self._replicas])

    def runs(self, length: int) -> dict[Checks, list[Run]]:
        """Leaves out those that are padding in every thread."""
        reach = self.reach
        found = collections.defaultdict(list)
        registers = itertools.product(*(range(size) for *_, size in self._register_dims))
        for register, indices in enumerate(registers):
            for first in range(0, self.vector_length, length):
                position = [first * (dim == self.vector_dim) for dim in range(len(reach))]
                for index, (dim, stride, _) in zip(indices, self._register_dims, strict=True):
                    position[dim] += index * stride
                verdicts = [
                    {self._counts(dim, start + offset) for offset in reach[dim]}
                    for dim, start in enumerate(position)
                ]
                if {False} not in verdicts:
                    checks = tuple((d, position[d]) for d, v in enumerate(verdicts) if False in v)
                    found[checks].append(Run(register, first, tuple(position)))
        return found

    def condition(self, offsets: list[Index], checks: Checks) -> ir.Value | None:
        conditions = []
        for dim, start in checks:
            padding, at = self._paddings[dim], offsets[dim] + start
            conditions.append(padding.rank(at).is_below(padding.limit))
            if dim in self._windows:  # Before its start, the number wraps around.
                conditions.append(self._number(dim, at).is_below(len(self._windows[dim])))
        return _all(conditions)


def as_elements(register: ir.Value, element: ir.Type) -> ir.Value:
    """Emits the same bits as a vector of `element`."""
    if register.type.element_type == element:
        return register
    length = register.type.shape[0] * element_bits(register.type) // bits_of(element)
    return vector.bitcast(ir.VectorType.get([length], element), register)


def _all(conditions: list[ir.Value]) -> ir.Value | None:
    return functools.reduce(arith.andi, conditions) if conditions else None
