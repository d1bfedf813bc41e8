"""Loads and stores between a padded value and memory that has only the author's elements."""

import copy
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, llvm, scf, vector

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import element_bits, is_smem, strides_of
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing, starts_in_phase
from mosaic_passes.rewrites.common.emit import Index, i32
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.values.matrix_loads import MATRIX_ROWS, load_matrices
from mosaic_passes.rewrites.fit.values.placement import Placement, Run
from mosaic_passes.rules.ir_reader import atomic_of

_WIDEST_ACCESS_BITS = 128
# In `ldmatrix`, four lanes share the 128 bits of a row.
_LANES_PER_ROW = 4
_ATOMICS = {
    ("add", "f32"): "add.f32",
    ("add", "i32"): "add.u32",
    **{("add", type_): f"add.noftz.{type_}" for type_ in ("f16", "bf16")},
    **{(kind, "i32"): f"{kind}.b32" for kind in ("and", "or", "xor")},
}


def atomic_instruction(store: ir.Operation) -> str | None:
    """For one element of a `vector_store`, if that is atomic."""
    if not (kind := atomic_of(store)):
        return None
    element = str(store.operands[0].type.element_type)
    if (kind, element) not in _ATOMICS:
        raise Declined(f"a padded value is stored with an atomic {kind} of {element}", [store])
    where = "shared::cta.relaxed.cta" if is_smem(store.operands[1].type) else "relaxed.gpu"
    return f"red.{where}.{_ATOMICS[kind, element]} [$0], $1;"


class MaskedTransfer:
    """Each thread moves those of its elements that are no padding."""

    def __init__(
        self,
        kernel: Kernel,
        memref: ir.Value,
        transforms: Transforms,
        paddings: Sequence[Padding],
        layout: TiledLayout,
    ) -> None:
        buffer = kernel.buffer(memref)
        self._is_in_phase = starts_in_phase(kernel, memref, transforms)
        self._first_row = 0
        self._memref, self._transforms = memref, transforms
        self._paddings, self._layout = paddings, layout
        self._bits = element_bits(memref.type)
        self._type = ir.VectorType.get([p.padded for p in paddings], memref.type.element_type)
        self._placement = Placement(paddings, layout)
        length = self._placement.vector_length
        self._run = length if self._moves_at_once(buffer, length) else 1
        self._matrix_dim = self._rows_of_matrices(buffer)

    @property
    def zeroed_dims(self) -> list[int]:
        """The dimensions whose padding a load fills with zeros."""
        return [dim for dim in range(len(self._paddings)) if dim != self._matrix_dim]

    @property
    def moves_whole_bytes(self) -> bool:
        return self._bits > 1 and self._run * self._bits % 8 == 0

    def of_rows(self, first: int, count: int) -> "MaskedTransfer":
        """For storing a part of the value."""
        rows, *others = self._paddings
        part = copy.copy(self)
        part._paddings = [Padding(min(max(rows.size - first, 0), count), count), *others]
        part._placement, part._first_row = Placement(part._paddings, self._layout), first
        if part._paddings[part._placement.vector_dim].limit % self._run:
            part._run = 1
        return part

    def load(self) -> ir.Value:
        results = [(self._type, self._layout)]
        primitive = emit.custom_primitive([self._memref], self._in_transforms(), results=results)
        with primitive as ([view], out):
            bits = ir.VectorType.get([self._placement.vector_length], emit.integer(self._bits))
            registers = [emit.splat(bits, 0)] * self._placement.register_count
            addressing = self._addressing(view)
            if self._matrix_dim is None:
                loaded = self._load_runs(addressing)
            else:
                rows = self._paddings[self._matrix_dim].size
                words = load_matrices(addressing, self._placement, self._matrix_dim, rows)
                loaded = ((run, llvm.bitcast(bits, word)) for run, word in words)
            for run, value in loaded:
                part = _cast(value, bits.element_type)
                registers[run.register] = _inserted(part, registers[run.register], run.first)
            typed = [_cast(register, self._type.element_type) for register in registers]
            whole = builtin.UnrealizedConversionCastOp([self._type], typed)
            whole.attributes["layout"] = self._layout.to_attribute()
            out.append(whole.result)
        return out[0]

    def store(self, value: ir.Value, atomic: str | None) -> None:
        placement, length = self._placement, 1 if atomic else self._run
        operands = [value, self._memref]
        primitive = emit.custom_primitive(operands, self._in_transforms(), [self._layout])
        with primitive as ([whole, view], _):
            register = ir.VectorType.get([placement.vector_length], self._type.element_type)
            types = [register] * placement.register_count
            registers = builtin.UnrealizedConversionCastOp(types, [whole]).results
            addressing = self._addressing(view)
            offsets = placement.offsets(thread := Index(emit.thread_in_warpgroup()))
            is_writer = placement.is_first_holder(thread) if atomic else None
            for checks, runs in placement.runs(length).items():
                with emit.when(placement.condition(offsets, checks)):
                    for number, first, position in runs:
                        bits = _cast(registers[number], emit.integer(self._bits))
                        part, at = _extracted(bits, first, length), self._index(offsets, position)
                        if atomic:
                            emit.ptx(atomic, addressing.address(at), part, predicate=is_writer)
                        else:
                            self._store_run(part, addressing.pointer(at))

    def _addressing(self, view: ir.Value) -> Addressing:
        return Addressing(view, self._transforms, self._bits, is_in_phase=self._is_in_phase)

    def _store_run(self, part: ir.Value, pointer: ir.Value) -> None:
        stored = _cast(part, self._in_memory.element_type) if self._bits < 8 else part
        llvm.store(stored, pointer, alignment=self._alignment)

    def _load_runs(self, addressing: Addressing) -> Iterator[tuple[Run, ir.Value]]:
        type_ = self._in_memory
        offsets = self._placement.offsets(Index(emit.thread_in_warpgroup()))

        def loads(runs: list[Run]) -> list[ir.Value]:
            pointers = (addressing.pointer(self._index(offsets, run.position)) for run in runs)
            return [llvm.load(type_, pointer, alignment=self._alignment) for pointer in pointers]

        for checks, runs in self._placement.runs(self._run).items():
            if (condition := self._placement.condition(offsets, checks)) is None:
                yield from zip(runs, loads(runs), strict=True)
                continue
            branch = emit.branch(condition, [type_] * len(runs))
            with ir.InsertionPoint(branch.then_block):
                scf.yield_(loads(runs))
            with ir.InsertionPoint(branch.else_block):
                scf.yield_([emit.splat(type_, 0)] * len(runs))
            yield from zip(runs, branch.results, strict=True)

    @property
    def _in_memory(self) -> ir.VectorType:
        """The type of one access. LLVM has no loads of narrower elements than bytes."""
        bits = max(self._bits, 8)
        return ir.VectorType.get([self._run * self._bits // bits], emit.integer(bits))

    @property
    def _alignment(self) -> int:
        return self._run * self._bits // 8

    def _in_transforms(self) -> list[Transforms]:
        return [self._transforms] * is_smem(self._memref.type)

    def _moves_at_once(self, buffer: Buffer, length: int) -> bool:
        """Whether so many elements are contiguous, aligned, and all padding or none."""
        dim, view = self._placement.vector_dim, buffer.views[self._memref]
        strides = strides_of(buffer.type)
        return (
            view.is_traced
            and length * self._bits <= _WIDEST_ACCESS_BITS
            and strides[view.dims[dim]] == 1
            and view.extents[view.dims[dim]].is_aligned(length)
            and self._paddings[dim].limit % length == 0
            and all(stride % length == 0 for d, stride in enumerate(strides) if d != view.dims[dim])
            and all(size % length == 0 for size in self._transforms.tiling[-1:])
        )

    def _rows_of_matrices(self, buffer: Buffer) -> int | None:
        """The dimension along which the rows lie, if `ldmatrix` can do the load."""
        placement, row_length = self._placement, _LANES_PER_ROW * self._run
        if len(self._paddings) != 2 or any(padding.interleave for padding in self._paddings):
            return None
        across, down = placement.vector_dim, 1 - placement.vector_dim
        lanes = [(across, self._run, _LANES_PER_ROW, 1), (down, 1, MATRIX_ROWS, _LANES_PER_ROW)]
        is_suited = (
            is_smem(self._memref.type)
            and row_length * self._bits == _WIDEST_ACCESS_BITS
            and self._run == placement.vector_length
            and placement.thread_dims[:2] == lanes
            and self._moves_at_once(buffer, row_length)
            and all(d != across for checks in placement.runs(self._run) for d, _ in checks)
        )
        return down if is_suited else None

    def _index(self, offsets: list[Index], position: tuple[int, ...]) -> list[ir.Value]:
        position = (position[0] + self._first_row, *position[1:])
        parts = zip(self._paddings, offsets, position, strict=True)
        return [padding.element(offset + start).value for padding, offset, start in parts]


def _cast(register: ir.Value, element: ir.Type) -> ir.Value:
    if register.type.element_type == element:
        return register
    length = (
        register.type.shape[0]
        * element_bits(register.type)
        // element_bits(ir.VectorType.get([1], element))
    )
    return vector.bitcast(ir.VectorType.get([length], element), register)


def _extracted(register: ir.Value, first: int, count: int) -> ir.Value:
    return register if count > 1 else llvm.extractelement(register, i32(first))


def _inserted(value: ir.Value, register: ir.Value, first: int) -> ir.Value:
    if value.type == register.type:
        return value
    return llvm.insertelement(register, llvm.extractelement(value, i32(0)), i32(first))
