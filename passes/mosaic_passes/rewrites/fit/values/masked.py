"""Loads and stores between a padded value and memory that has only the author's elements."""

import copy
import operator
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, scf

from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.buffers import OVERWRITES, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import element_bits, is_smem, owner, strides_of
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing, starts_in_phase
from mosaic_passes.rewrites.common.emit import Index, i32
from mosaic_passes.rewrites.common.remote_stores import Transfer
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.values import nibbles
from mosaic_passes.rewrites.fit.values.matrix_loads import MATRIX_ROWS, load_matrices
from mosaic_passes.rewrites.fit.values.placement import Held, Place, Placement, Run, as_elements

_WIDEST_ACCESS_BITS = 128
_WIDEST_REMOTE_BITS = 64
# SMEM serves accesses of this width half a warp at a time.
_HALF_WARP_BITS = 64
# In `ldmatrix`, four lanes share the 128 bits of a row.
_LANES_PER_ROW = 4


class MaskedTransfer:
    """Each thread moves those of its elements that are no padding."""

    def __init__(
        self,
        kernel: Kernel,
        memref: ir.Value,
        transforms: Transforms,
        paddings: Sequence[Padding],
        layout: TiledLayout,
        dims: Sequence[int | None] | None = None,
    ) -> None:
        """`dims` has the value's dimension for each of the memref's, or None where its index is 0.

        A load repeats the elements along any other dimension of the value.
        """
        buffer = kernel.buffer(memref)
        self._is_in_phase = starts_in_phase(kernel, memref, transforms)
        self._corner: Sequence[int] = ()
        self._memref, self._transforms = memref, transforms
        self._paddings, self._layout = paddings, layout
        self._dims = list(range(len(paddings)) if dims is None else dims)
        sizes = [1 if dim is None else paddings[dim].size for dim in self._dims]
        self._fills_memref = sizes == memref.type.shape
        # In memory, a boolean has a byte.
        self._is_boolean = element_bits(memref.type) == 1
        self._bits = 8 if self._is_boolean else element_bits(memref.type)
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
    def moves_halves_of_bytes(self) -> bool:
        return self._run * self._bits == nibbles.BITS

    def of_rows(self, first: int, count: int) -> "MaskedTransfer":
        """For storing a part of the value."""
        rows, *others = self._paddings
        part = copy.copy(self)
        part._fills_memref = False
        part._paddings = [Padding(min(max(rows.size - first, 0), count), count), *others]
        part._placement, part._corner = Placement(part._paddings, self._layout), [first]
        if part._paddings[part._placement.vector_dim].limit % self._run:
            part._run = 1
        return part

    def at(self, corner: Sequence[int]) -> "MaskedTransfer":
        """For storing the value to a part of the memref, which may start inside a tile."""
        part = copy.copy(self)
        part._corner, dim = corner, self._placement.vector_dim
        if dim < len(corner) and corner[dim] % self._run:
            part._run = 1
        return part

    def of_window(self, window: Sequence[range]) -> "MaskedTransfer":
        """For storing only these elements, to a memref of their shape."""
        part = copy.copy(self)
        part._fills_memref = False
        part._placement = Placement(self._paddings, self._layout, window)
        along = window[part._placement.vector_dim]
        if along.start % self._run or along.stop % self._run:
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
                loaded = self._load_runs(view, addressing)
            else:
                rows = self._paddings[self._matrix_dim].size
                words = load_matrices(addressing, self._placement, self._matrix_dim, rows)
                loaded = ((run, llvm.bitcast(bits, word)) for run, word in words)
            for run, value in loaded:
                part = as_elements(value, bits.element_type)
                registers[run.register] = _inserted(part, registers[run.register], run.first)
            typed = list(map(self._typed, registers))
            whole = builtin.UnrealizedConversionCastOp([self._type], typed)
            whole.attributes["layout"] = self._layout.to_attribute()
            out.append(whole.result)
        return out[0]

    def store(self, value: ir.Value, atomic: str | None) -> None:
        operands = [value, self._memref]
        primitive = emit.custom_primitive(operands, self._in_transforms(), [self._layout])
        with primitive as ([whole, view], _):
            if self._fills_memref and not atomic:
                owner(view).attributes[OVERWRITES] = ir.UnitAttr.get()
            addressing = self._addressing(view)
            halves = self._nibbles(view, addressing)
            for part, held in self._held(whole, 1 if atomic else self._run, atomic or halves):
                if atomic:
                    emit.ptx(atomic, addressing.address(self._in_memref(held.place.indices)), part)
                elif halves:
                    halves.store(self._in_memref(held.place.indices), part)
                else:
                    part = llvm.bitcast(self._in_memory, part) if self._bits < 8 else part
                    llvm.store(
                        part, self._pointer(held.place, addressing), alignment=self._alignment
                    )

    def _pointer(self, place: Place, addressing: Addressing) -> ir.Value:
        """Runs that lie whole tiles apart share a register for their address."""
        if self._bits < 8 or self._dims != list(range(len(place.own))):
            return addressing.pointer(self._in_memref(place.indices))
        shift = addressing.whole_tiles(place.constant)
        near = place._replace(constant=list(map(operator.sub, place.constant, shift)))
        return addressing.shifted(addressing.pointer(self._in_memref(near.indices)), shift)

    def _stagger(self, length: int) -> int:
        """In columns. Half a warp takes 32 bytes of 4 rows, which a swizzle leaves 2 to a bank."""
        is_in_pairs = (
            length * self._bits == _HALF_WARP_BITS
            and self._transforms == Transforms.for_mma(max(SWIZZLES), self._bits)
            and self._holds_matrices(length)
            and self._placement.vector_dim == 1
        )
        return self._transforms.tiling[-1] // 2 if is_in_pairs else 0

    def send(self, value: ir.Value, transfer: Transfer) -> None:
        """Stores to the same place in another block."""
        is_single = transfer.atomic or self._run * self._bits > _WIDEST_REMOTE_BITS
        length = 1 if is_single else self._run
        operands = [value, self._memref, *transfer.peer_operands()]
        primitive = emit.custom_primitive(operands, self._in_transforms(), [self._layout])
        with primitive as ([whole, view, *peer], _):
            addressing = self._addressing(view)
            with transfer.sending(length * self._bits, *peer) as send:
                for part, held in self._held(whole, length, once=True):
                    send(addressing.address(self._in_memref(held.place.indices)), part)
        transfer.adapt_waits(length * self._bits)

    def _held(self, whole: ir.Value, length: int, once: object) -> Iterator[tuple[ir.Value, Held]]:
        for held in self._placement.held(whole, length, bool(once), self._stagger(length)):
            yield arith.extui(emit.integer(8), held.part) if self._is_boolean else held.part, held

    def _typed(self, register: ir.Value) -> ir.Value:
        if self._is_boolean:
            return arith.cmpi(arith.CmpIPredicate.ne, register, emit.splat(register.type, 0))
        return as_elements(register, self._type.element_type)

    def _nibbles(self, view: ir.Value, addressing: Addressing) -> nibbles.Nibbles | None:
        if not self.moves_halves_of_bytes:
            return None
        return nibbles.Nibbles(view, self._transforms, addressing)

    def _addressing(self, view: ir.Value) -> Addressing:
        return Addressing(view, self._transforms, self._bits, is_in_phase=self._is_in_phase)

    def _load_runs(self, view: ir.Value, addressing: Addressing) -> Iterator[tuple[Run, ir.Value]]:
        type_, halves = self._in_memory, self._nibbles(view, addressing)
        offsets = self._placement.offsets(Index(emit.thread_in_warpgroup()))

        def load(place: Place) -> ir.Value:
            if halves:
                return llvm.bitcast(type_, halves.load(self._in_memref(place.indices)))
            return llvm.load(type_, self._pointer(place, addressing), alignment=self._alignment)

        def load_all(runs: Sequence[Run]) -> Iterator[tuple[Run, ir.Value]]:
            for turn in self._placement.turns(offsets, runs, self._stagger(self._run)):
                values = turn.exchanged(list(map(load, turn.places)))
                yield from zip(turn.runs, values, strict=True)

        for checks, runs in self._placement.runs(self._run).items():
            if (condition := self._placement.condition(offsets, checks)) is None:
                yield from load_all(runs)
                continue
            branch = emit.branch(condition, [type_] * len(runs))
            with ir.InsertionPoint(branch.then_block):
                loaded = dict(load_all(runs))
                scf.yield_([loaded[run] for run in runs])
            with ir.InsertionPoint(branch.else_block):
                scf.yield_([emit.splat(type_, 0)] * len(runs))
            yield from zip(runs, branch.results, strict=True)

    @property
    def _in_memory(self) -> ir.VectorType:
        """The type of one run. LLVM has no loads of vectors of narrower elements than bytes."""
        bits = min(max(self._bits, 8), self._run * self._bits)
        return ir.VectorType.get([self._run * self._bits // bits], emit.integer(bits))

    @property
    def _alignment(self) -> int:
        return self._run * self._bits // 8

    def _in_transforms(self) -> list[Transforms]:
        return [self._transforms] * is_smem(self._memref.type)

    def _moves_at_once(self, buffer: Buffer, length: int) -> bool:
        """Whether so many elements are contiguous, aligned, and all padding or none."""
        dim, view = self._placement.vector_dim, buffer.views[self._memref]
        if self._is_boolean or not view.is_traced or dim not in self._dims:
            return False
        strides, along = strides_of(buffer.type), view.dims[self._dims.index(dim)]
        return (
            length * self._bits <= _WIDEST_ACCESS_BITS
            and strides[along] == 1
            and view.extents[along].is_aligned(length)
            and self._paddings[dim].limit % length == 0
            and all(stride % length == 0 for d, stride in enumerate(strides) if d != along)
            and all(size % length == 0 for size in self._transforms.tiling[-1:])
        )

    def _rows_of_matrices(self, buffer: Buffer) -> int | None:
        """The dimension along which the rows lie, if `ldmatrix` can do the load."""
        placement, row_length = self._placement, _LANES_PER_ROW * self._run
        across = placement.vector_dim
        is_suited = (
            is_smem(self._memref.type)
            and row_length * self._bits == _WIDEST_ACCESS_BITS
            and self._holds_matrices(self._run)
            and self._moves_at_once(buffer, row_length)
            and all(d != across for checks in placement.runs(self._run) for d, _ in checks)
        )
        return 1 - across if is_suited else None

    def _holds_matrices(self, length: int) -> bool:
        """Whether a warp has 8 rows of a matrix at a time, each as four runs of this `length`."""
        placement = self._placement
        across, down = placement.vector_dim, 1 - placement.vector_dim
        lanes = [(across, length, _LANES_PER_ROW, 1), (down, 1, MATRIX_ROWS, _LANES_PER_ROW)]
        return (
            self._dims == [0, 1]
            and len(self._paddings) == 2
            and not any(padding.interleave for padding in self._paddings)
            and length == placement.vector_length
            and placement.thread_dims[:2] == lanes
        )

    def _in_memref(self, index: list[Index]) -> list[ir.Value]:
        index = [*map(operator.add, index, self._corner), *index[len(self._corner) :]]
        return [i32(0) if dim is None else index[dim].value for dim in self._dims]


def _inserted(value: ir.Value, register: ir.Value, first: int) -> ir.Value:
    if value.type == register.type:
        return value
    return llvm.insertelement(register, llvm.extractelement(value, i32(0)), i32(first))
