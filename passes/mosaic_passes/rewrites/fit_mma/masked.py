"""Loads and stores between a padded value and memory that has only the author's elements."""

import collections
import itertools
import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, scf, vector

from mosaic_passes.analysis.buffers import Buffer
from mosaic_passes.analysis.layouts import Replicated, TiledLayout, Transforms
from mosaic_passes.analysis.ops import element_bits, strides_of
from mosaic_passes.rewrites import emit
from mosaic_passes.rewrites.addressing import Addressing
from mosaic_passes.rewrites.emit import Index, i32
from mosaic_passes.rewrites.fit_mma.axes import Padding

_WIDEST_ACCESS_BITS = 128
# A register, its first element that the access moves, and that element's position in thread 0.
_Access = tuple[int, int, tuple[int, ...]]


class MaskedTransfer:
    """Each thread moves those of its elements that are no padding. Loads give zero for the rest."""

    def __init__(
        self,
        buffer: Buffer,
        memref: ir.Value,
        transforms: Transforms,
        paddings: Sequence[Padding],
        layout: TiledLayout,
    ) -> None:
        self._memref, self._transforms = memref, transforms
        self._paddings, self._layout = paddings, layout
        self._shape = [padding.padded for padding in paddings]
        self._bits = element_bits(memref.type)
        self._type = ir.VectorType.get(self._shape, memref.type.element_type)
        self._dims = layout.tiled_dims(self._shape)
        self._run = self._elements_at_once(buffer)

    def load(self) -> ir.Value:
        results = [(self._type, self._layout)]
        with emit.custom_primitive([self._memref], self._in_transforms(), results=results) as (
            [view],
            out,
        ):
            length = self._layout.vector_length
            bits = ir.VectorType.get([length], emit.integer(self._bits))
            registers = [emit.splat(bits, 0)] * self._register_count()
            addressing, thread = (
                Addressing(view, self._transforms, self._bits),
                self._thread_offsets(),
            )
            for checks, accesses in self._accesses().items():
                values = self._loaded(addressing, thread, checks, accesses)
                for (register, first, _), value in zip(accesses, values, strict=True):
                    registers[register] = _inserted(value, registers[register], first)
            typed = [_cast(register, self._type.element_type) for register in registers]
            whole = builtin.UnrealizedConversionCastOp([self._type], typed)
            whole.attributes["layout"] = self._layout.to_attribute()
            out.append(whole.result)
        return out[0]

    def store(self, value: ir.Value) -> None:
        operands = [value, self._memref]
        with emit.custom_primitive(operands, self._in_transforms(), [self._layout]) as (
            [whole, view],
            _,
        ):
            register = ir.VectorType.get([self._layout.vector_length], self._type.element_type)
            registers = builtin.UnrealizedConversionCastOp(
                [register] * self._register_count(), [whole]
            ).results
            addressing, thread = (
                Addressing(view, self._transforms, self._bits),
                self._thread_offsets(),
            )
            for checks, accesses in self._accesses().items():
                with emit.when(self._condition(thread, checks)):
                    for number, first, position in accesses:
                        bits = _cast(registers[number], emit.integer(self._bits))
                        pointer = self._pointer(addressing, thread, position)
                        llvm.store(
                            _extracted(bits, first, self._run), pointer, alignment=self._alignment
                        )

    def _loaded(
        self,
        addressing: Addressing,
        thread: list[Index],
        checks: tuple[tuple[int, int], ...],
        accesses: list[_Access],
    ) -> list[ir.Value]:
        type_ = ir.VectorType.get([self._run], emit.integer(self._bits))

        def loads() -> list[ir.Value]:
            pointers = (self._pointer(addressing, thread, position) for *_, position in accesses)
            return [llvm.load(type_, pointer, alignment=self._alignment) for pointer in pointers]

        if (condition := self._condition(thread, checks)) is None:
            return loads()
        branch = scf.IfOp(condition, [type_] * len(accesses), has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_(loads())
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([emit.splat(type_, 0)] * len(accesses))
        return list(branch.results)

    @property
    def _alignment(self) -> int:
        return self._run * self._bits // 8

    def _in_transforms(self) -> list[Transforms]:
        return [self._transforms] * (self._memref.type.memory_space is not None)

    def _elements_at_once(self, buffer: Buffer) -> int:
        """A whole register, if that is contiguous, aligned, and all padding or none."""
        dim, _, run = self._dims[self._layout.vector_dim]
        view, strides = buffer.views[self._memref], strides_of(buffer.type)
        is_whole = (
            view.is_traced
            and run * self._bits <= _WIDEST_ACCESS_BITS
            and strides[view.dims[dim]] == 1
            and view.extents[view.dims[dim]].is_aligned(run)
            and self._paddings[dim].limit % run == 0
            and all(stride % run == 0 for d, stride in enumerate(strides) if d != view.dims[dim])
            and all(size % run == 0 for size in self._transforms.tiling[-1:])
        )
        return run if is_whole else 1

    def _register_dims(self) -> list[tuple[int, int, int]]:
        layout = self._layout
        taken = {*layout.warp_dims, *layout.lane_dims, layout.vector_dim}
        return [dim for i, dim in enumerate(self._dims, -len(self._dims)) if i not in taken]

    def _register_count(self) -> int:
        return math.prod(size for *_, size in self._register_dims())

    def _thread_dims(self) -> list[tuple[int, int, int, int]]:
        """The dimension, stride and size that the thread's number indexes, and its divisor."""
        found, divisor = [], 1
        for dim in reversed((*self._layout.warp_dims, *self._layout.lane_dims)):
            if isinstance(dim, Replicated):
                divisor *= dim.times
            else:
                found.append((*self._dims[dim], divisor))
                divisor *= self._dims[dim][2]
        return found

    def _thread_offsets(self) -> list[Index]:
        thread, offsets = Index(emit.thread_in_warpgroup()), [Index(i32(0))] * len(self._shape)
        for dim, stride, size, divisor in self._thread_dims():
            offsets[dim] += thread // divisor % size * stride
        return offsets

    def _accesses(self) -> dict[tuple[tuple[int, int], ...], list[_Access]]:
        """By the dimensions and positions at which only some threads have an element."""
        reach = [{0} for _ in self._shape]
        for dim, stride, size, _ in self._thread_dims():
            reach[dim] = {offset + i * stride for offset in reach[dim] for i in range(size)}
        dims, (vector_dim, _, length) = self._register_dims(), self._dims[self._layout.vector_dim]
        found = collections.defaultdict(list)
        for register, indices in enumerate(itertools.product(*(range(size) for *_, size in dims))):
            for first in range(0, length, self._run):
                position = [first * (dim == vector_dim) for dim in range(len(self._shape))]
                for index, (dim, stride, _) in zip(indices, dims, strict=True):
                    position[dim] += index * stride
                verdicts = [
                    {padding.rank(start + offset) < padding.limit for offset in offsets}
                    for padding, start, offsets in zip(self._paddings, position, reach, strict=True)
                ]
                if {False} not in verdicts:
                    checks = tuple((d, position[d]) for d, v in enumerate(verdicts) if False in v)
                    found[checks].append((register, first, tuple(position)))
        return found

    def _condition(
        self, thread: list[Index], checks: tuple[tuple[int, int], ...]
    ) -> ir.Value | None:
        condition = None
        for dim, start in checks:
            padding = self._paddings[dim]
            holds = padding.rank(thread[dim] + start).is_below(padding.limit)
            condition = holds if condition is None else arith.andi(condition, holds)
        return condition

    def _pointer(
        self, addressing: Addressing, thread: list[Index], position: tuple[int, ...]
    ) -> ir.Value:
        parts = zip(self._paddings, thread, position, strict=True)
        return addressing.pointer([p.index(offset + start).value for p, offset, start in parts])


def _cast(register: ir.Value, element: ir.Type) -> ir.Value:
    if register.type.element_type == element:
        return register
    return vector.bitcast(ir.VectorType.get(register.type.shape, element), register)


def _extracted(register: ir.Value, first: int, count: int) -> ir.Value:
    return register if [count] == register.type.shape else llvm.extractelement(register, i32(first))


def _inserted(value: ir.Value, register: ir.Value, first: int) -> ir.Value:
    if value.type == register.type:
        return value
    return llvm.insertelement(register, llvm.extractelement(value, i32(0)), i32(first))
