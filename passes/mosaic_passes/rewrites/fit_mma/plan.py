"""Everything that fitting a group of MMAs changes."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.driver.state import PassState
from mosaic_passes.hardware.product import LHS, RHS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir.buffers import (
    SLICE_TMEM,
    STORE_TMEM,
    TMEM_ALLOC,
    VECTOR_LOAD,
    VECTOR_STORE,
    WARP_MAP,
    Buffer,
)
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import attribute_value, enclosing, is_tmem
from mosaic_passes.rewrites.common import copies, emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Cost, Declined
from mosaic_passes.rewrites.fit_mma import pieces, tmem, zeros
from mosaic_passes.rewrites.fit_mma.axes import Padding
from mosaic_passes.rewrites.fit_mma.choice import Choice
from mosaic_passes.rewrites.fit_mma.operand_copies import OperandCopy
from mosaic_passes.rewrites.fit_mma.register_layouts import RegisterLayouts
from mosaic_passes.rewrites.fit_mma.side_operands import SideOperands
from mosaic_passes.rewrites.fit_mma.smem import PaddedSmem, require_rearrangeable
from mosaic_passes.rewrites.fit_mma.storage import Storage, vector_part
from mosaic_passes.rewrites.fit_mma.ties import Ties
from mosaic_passes.rewrites.fit_mma.tmem import PaddedTmem
from mosaic_passes.rewrites.fit_mma.values import PaddedValues
from mosaic_passes.rewrites.fit_mma.vector_ops import LOADS, STORES, is_vector, transferred
from mosaic_passes.rewrites.pad_transfers.small_values import drop_optimized

_K_DIMS = {LHS: 1, RHS: 0}


class Plan:
    """Creating it raises `Declined` or else leaves nothing that can fail."""

    def __init__(
        self, kernel: Kernel, state: PassState, ties: Ties, mmas: list[Mma], choice: Choice
    ) -> None:
        self._kernel, self._ties, self._choice = kernel, ties, choice
        self._mmas = [(mma, mma.product, fit) for mma, fit in zip(mmas, choice.fits, strict=True)]
        self._allocator = Allocator(kernel)
        self._storages: dict[Buffer, Storage] = {}
        self._copies: list[OperandCopy] = []
        paddings = {value: self._paddings_of(value) for value in ties.vectors}
        self._paddings = {v: each for v, each in paddings.items() if any(p.changes for p in each)}
        for buffer in choice.arrangements:
            self._plan_smem(buffer)
        for buffer in kernel.buffers(SLICE_TMEM):
            self._plan_tmem(buffer)
        self._require_nothing_left_out()
        self._require_no_other_mma(mmas)
        self._sides = SideOperands(kernel, self._allocator, mmas)
        self._values = PaddedValues(
            kernel, self._allocator, state, ties, self._paddings, self._register_layouts()
        )
        self._cleared: dict[PaddedSmem, int] = {}
        # The operands whose padding of K each copy overwrites, with their K.
        self._dirty: dict[ir.Value, int] = {}
        for mma in mmas:
            for number, dim in _K_DIMS.items():
                self._plan_zeros(mma, number, dim)
        self._allocator.require_fit()

    def _paddings_of(self, value: ir.Value) -> list[Padding]:
        return [self._choice.padding(self._ties.axis(value, dim)) for dim in range(value.type.rank)]

    def _padded_shape(self, value: ir.Value) -> list[int]:
        return [padding.padded for padding in self._paddings_of(value)]

    def _buffer_paddings(self, buffer: Buffer) -> list[Padding]:
        axes = (self._ties.buffer_axis(buffer, dim) for dim in range(buffer.type.rank))
        return list(map(self._choice.padding, axes))

    def _plan_smem(self, buffer: Buffer) -> None:
        arrangement, shape = self._choice.arrangements[buffer], list(buffer.type.shape)
        for access in buffer.accesses if buffer.is_traced else ():
            view = access.view
            for dim, size in zip(view.dims, self._padded_shape(view.value), strict=True):
                shape[dim] = max(shape[dim], view.extents[dim].max_start + size)
        shape[-2:] = arrangement.rounded(buffer, *shape[-2:])
        copying = list(filter(copies.is_copy, buffer.accesses))
        if shape == buffer.type.shape and not arrangement.in_panels:
            if (
                all(pin.transforms == arrangement.transforms(buffer) for pin in buffer.pins)
                and buffer.pins
            ):
                return
            if all(arrangement.copies_whole_tiles(buffer, copy) for copy in copying):
                require_rearrangeable(self._kernel, buffer, arrangement)
                return
        if shape[:-2] != buffer.type.shape[:-2]:
            raise Declined(f"the stages of {buffer} would need padding")
        storage = PaddedSmem(self._kernel, self._allocator, buffer, arrangement, *shape[-2:])
        self._storages[buffer] = storage
        self._copies += [OperandCopy(self._kernel, storage, copy) for copy in copying]

    def _plan_tmem(self, buffer: Buffer) -> None:
        axes = [self._ties.buffer_axis(buffer, dim) for dim in range(buffer.type.rank)]
        if not any(axis in self._choice.paddings for axis in axes):
            return
        shape = [padding.padded for padding in self._buffer_paddings(buffer)]
        if shape != buffer.type.shape or shape[0] > TMEM_LANES:
            collective = self._is_collective()
            self._storages[buffer] = PaddedTmem(
                self._kernel, self._allocator, buffer, shape, collective
            )

    def _is_collective(self) -> bool:
        return any(attribute_value(op, "collective") for op in self._kernel.ops(TMEM_ALLOC))

    def _require_nothing_left_out(self) -> None:
        """TMEM that the kernel does not slice out itself cannot grow."""
        for op in self._ties.ops:
            for value in op.operands if op.name in (*LOADS, *STORES) or Mma.of(op) else ():
                if (
                    is_tmem(value.type)
                    and (buffer := self._kernel.buffer(value)) not in self._storages
                ):
                    shape = self._padded_shape(value)
                    is_ours = self._ties.axis(value, 0) in self._choice.paddings
                    is_split = is_ours and shape[0] > TMEM_LANES and value == op.operands[0]
                    if shape != value.type.shape or is_split:
                        raise Declined(f"the kernel does not allocate {buffer} itself")

    def _require_no_other_mma(self, mmas: list[Mma]) -> None:
        """One that is not refitted would be erased with the old views."""
        fitted = set(mmas)
        for buffer in self._storages:
            if any((mma := Mma.of(a.op)) and mma not in fitted for a in buffer.accesses):
                raise Declined(f"{buffer} would grow, and an MMA that cannot be fitted uses it too")

    def _register_layouts(self) -> RegisterLayouts:
        from_tmem, has_new_height = {}, set()
        for op in self._ties.ops:
            if op.name in (*LOADS, *STORES) and is_tmem(transferred(op)[1].type):
                value, memref = transferred(op)
                buffer, shape = self._kernel.buffer(memref), self._padded_shape(value)
                from_tmem[value] = tmem.register_layout(buffer, shape, self._is_collective())
                is_as_before = buffer.type.shape[0] == TMEM_LANES == min(shape[0], TMEM_LANES)
                if buffer in self._storages and not is_as_before:
                    has_new_height.add(value)
        fits = [(mma, fit) for mma, _, fit in self._mmas]
        return RegisterLayouts(self._ties, fits, self._padded_shape, from_tmem, has_new_height)

    def _plan_zeros(self, mma: Mma, number: int, dim: int) -> None:
        operand = mma.operand(number)
        padding = self._paddings_of(operand)[dim]
        if not padding.changes:
            return
        if is_vector(operand):
            self._values.need_zeros(mma.op, number, dim)
            return
        buffer = self._kernel.buffer(operand)
        k_dim, storage = buffer.views[operand].dims[dim], self._storages[buffer]
        for access in buffer.accesses:
            if access.op.name in (VECTOR_STORE, STORE_TMEM) and k_dim in access.view.dims:
                stored_dim = access.view.dims.index(k_dim)
                if is_tmem(buffer.type) and not self._ties.spans(access.view.value, stored_dim):
                    raise Declined(f"{buffer} is written in parts, none of which has its padding")
                self._values.need_zeros(access.op, 0, stored_dim)
            elif access.may_write and is_tmem(buffer.type):
                raise Declined(f"an MMA writes {buffer}, so its padding would not be zero")
        if not isinstance(storage, PaddedSmem):
            return
        if storage not in self._cleared:
            self._cleared[storage] = self._allocator.new_alias_id()
        if k_dim != buffer.type.rank - 1:
            return
        greedy = [c for c in self._copies if c.storage is storage and c.reads_neighbours]
        if not all(copy.leave_out_neighbours() for copy in greedy):
            if mma.product.collective:
                raise Declined(
                    f"a copy would put its neighbours into the padding of {buffer} in both blocks"
                )
            if padding.size * buffer.bits % 8:
                raise Declined(f"the rows of {buffer} end inside a byte")
            is_apart = self._kernel.warpgroups != 1 or enclosing(mma.op, WARP_MAP)
            if VECTOR_LOAD in buffer.accessed_by and is_apart:
                raise Declined(f"other warps may load {buffer} while its padding is zeroed")
            self._dirty[operand] = padding.size

    def apply(self) -> Cost:
        cost = self._allocator.commit()
        buffers = {value: buffer for buffer in self._storages for value in buffer.views}
        transfers = [
            (storage, access.op)
            for buffer, storage in self._storages.items()
            for access in buffer.accesses
            if access.op.name in (*LOADS, *STORES)
        ]
        self._sides.apply()
        self._pin_unmoved_operands()
        for storage in self._storages.values():
            storage.install()
        self._values.retype()
        for copy in self._copies:
            copy.apply()
        for mma, product, fit in self._mmas:

            def part_of(
                value: ir.Value, offsets: Sequence[int], sizes: Sequence[int], mma: Mma = mma
            ) -> ir.Value:
                if is_vector(value):
                    return vector_part(value, offsets, sizes)
                if value not in buffers:
                    return emit.subview(value, offsets, sizes)
                return self._part_of_operand(
                    mma, self._storages[buffers[value]], value, offsets, sizes
                )

            pieces.split(mma, product, fit, part_of)
        for storage, op in transfers:
            if isinstance(storage, PaddedSmem):
                drop_optimized(op)
            storage.rewrite_transfer(op)
        self._values.finish()
        if self._cleared:
            zeros.clear_at_start(self._kernel, list(self._cleared.items()))
        for storage in self._storages.values():
            storage.erase_old_views()
        for copy in self._copies:
            copy.finish()
        return cost

    def _part_of_operand(
        self,
        mma: Mma,
        storage: Storage,
        value: ir.Value,
        offsets: Sequence[int],
        sizes: Sequence[int],
    ) -> ir.Value:
        part = storage.part(value, offsets, sizes)
        if value in self._dirty and isinstance(storage, PaddedSmem):
            dim = storage.buffer.views[value].dims.index(storage.buffer.type.rank - 1)
            if 0 < (first := self._dirty[value] - offsets[dim]) < sizes[dim]:
                if VECTOR_LOAD in storage.buffer.accessed_by:
                    emit.warpgroup_barrier()  # A slower warp may still be loading the padding.
                zeros.clear_last_columns(mma.op, storage.panel_at(self._dirty[value]), part, first)
        return part

    def _pin_unmoved_operands(self) -> None:
        for buffer, arrangement in self._choice.arrangements.items():
            if buffer in self._storages:
                continue
            transforms = arrangement.transforms(buffer)
            for pin in buffer.pins:
                if pin.transforms != transforms:
                    pin.op.attributes["transforms"] = transforms.to_attribute(pin.op.result.type)
            for op in () if buffer.pins else buffer.slices:
                with ir.InsertionPoint.after(op), op.location:
                    pinned = emit.with_transforms(op.result, transforms)
                op.result.replace_all_uses_except(pinned, pinned.owner.operation)
