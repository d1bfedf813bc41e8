"""Plans the loads and stores of padded values, where the memory keeps the author's shape."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.hardware.targets import SWIZZLES, WARPGROUP_THREADS
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM, VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.ir.layouts import TiledLayout, Transforms, element_per_thread_layout
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import attribute_value, element_bits, format_shape, is_smem, size_in_bytes
from mosaic_passes.ir.vectors import Vector, transferred
from mosaic_passes.rewrites.common import atomics, banks, copies, emit, tiles
from mosaic_passes.rewrites.common.remote_stores import Transfer
from mosaic_passes.rewrites.common.rewrite import Declined, require_unentangled
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.ties import Obstructed
from mosaic_passes.rewrites.fit.values import nibbles
from mosaic_passes.rewrites.fit.values.epilogues import Epilogue, StoreInParts, can_be_cut
from mosaic_passes.rewrites.fit.values.masked import MaskedTransfer
from mosaic_passes.rewrites.fit.values.padded import PaddedValues
from mosaic_passes.rewrites.fit.values.register_layouts import default_layout
from mosaic_passes.rewrites.fit.values.steps import DropOptimized, Stage, Step
from mosaic_passes.rules.async_store import cluster_index
from mosaic_passes.rules.ir_reader import atomic_of


@dataclasses.dataclass(frozen=True)
class Masking:
    """The layout in which a padded value is loaded or stored."""

    paddings: list[Padding]
    layout: TiledLayout
    # If only inference knows the value's own layout, the two meet in SMEM.
    staging: Staging | None

    @classmethod
    def of(cls, value: Vector, padded: PaddedValues) -> "Masking":
        own = padded.layout_of(value)
        layout = own or any_layout(padded.layouts.shape_of(value))
        return cls(padded.of(value), layout, None if own else padded.staging(value))

    def before_store(self, value: Vector) -> Vector:
        if self.staging:
            return self.staging.convert(value, self.layout)
        return emit.layout_cast(value, self.layout)

    def after_load(self, value: Vector) -> Vector:
        return self.staging.convert(value, None) if self.staging else value


@dataclasses.dataclass(frozen=True)
class MaskedLoad(Step):
    masking: Masking
    transfer: MaskedTransfer
    stage = Stage.MASKED_LOADS

    def apply(self) -> None:
        emit.replace(self.op, self.masking.after_load(self.transfer.load()))


@dataclasses.dataclass(frozen=True)
class MaskedStore(Step):
    masking: Masking
    transfer: MaskedTransfer
    atomic: str | None
    stage = Stage.MASKED_STORES

    def apply(self) -> None:
        epilogue, layout = Epilogue(self.op), self.masking.layout
        if self.masking.staging or not (
            epilogue.has_parts and layout.tiles_shape(epilogue.part_shape)
        ):
            value = self.masking.before_store(self.op.operands[0])
            with emit.between_barriers():
                self.transfer.store(value, self.atomic)
            self.op.erase()
            return
        with emit.between_barriers():
            for row, part in epilogue.parts():
                rows = self.transfer.of_rows(row, part.type.shape[0])
                rows.store(emit.layout_cast(part, layout), self.atomic)
        epilogue.erase()


@dataclasses.dataclass(frozen=True)
class MaskedSend(Step):
    masking: Masking
    transfer: MaskedTransfer
    remote: Transfer
    stage = Stage.MASKED_STORES

    def apply(self) -> None:
        self.transfer.send(self.masking.before_store(self.op.operands[0]), self.remote)
        self.op.erase()


def any_layout(shape: Sequence[int]) -> TiledLayout:
    """If none suits a matrix of this shape, one that deals out its last dimension alone."""
    threads = math.gcd(WARPGROUP_THREADS, shape[-1])
    return default_layout(shape) or element_per_thread_layout(threads)


def plan(op: ir.Operation, padded: PaddedValues) -> Iterator[Step]:
    value, memref = transferred(op)
    kernel = padded.ties.kernel
    buffer = kernel.buffer(memref)
    if not _is_masked(op, padded):
        if padded.layouts.is_outdated(value):
            yield DropOptimized(op)
        if buffer not in padded.ties.operands and can_be_cut(op, buffer):
            yield StoreInParts(op)
        return
    is_elsewhere = memref.type.memory_space is not None and not is_smem(memref.type)
    if is_elsewhere or attribute_value(op, "multimem"):
        raise Obstructed(op)
    if is_smem(memref.type) and buffer not in padded.transforms:
        padded.transforms[buffer] = _transforms_for(op, buffer, padded)
        # An optimized access would need inference to choose the buffer's swizzle.
        yield from (DropOptimized(access.op) for access in buffer.accesses if not buffer.pins)
    masking, transforms = Masking.of(value, padded), padded.transforms.get(buffer, Transforms())
    transfer = MaskedTransfer(kernel, memref, transforms, masking.paddings, masking.layout)
    if op.name == VECTOR_LOAD:
        yield MaskedLoad(op, masking, transfer)
    elif op.name == ASYNC_STORE_SMEM:
        yield MaskedSend(op, masking, transfer, _remote(op, padded))
    elif transfer.moves_halves_of_bytes and size_in_bytes(buffer.type) % nibbles.WORD_BYTES:
        size = format_shape(buffer.type.shape)
        raise Declined(
            f"4-bit elements are stored by words, and their {size} array ends inside one"
        )
    elif (atomic := atomics.instruction_for(op)) or not atomic_of(op):
        yield MaskedStore(op, masking, transfer, atomic)
    else:
        raise Obstructed(op)


def _is_masked(op: ir.Operation, padded: PaddedValues) -> bool:
    if op.name not in (VECTOR_LOAD, VECTOR_STORE, ASYNC_STORE_SMEM) or op in padded.ties.boundary:
        return False
    (value, memref), ties = transferred(op), padded.ties
    # JAX moves no booleans, and has no atomic for a layout that repeats elements.
    is_beyond_jax = element_bits(value.type) == 1 or (op.name == VECTOR_STORE and atomic_of(op))
    is_needed = value in padded.paddings or (
        is_beyond_jax and padded.is_reached(value) and not _suits_jax(value, padded)
    )
    return bool(is_needed) and ties.kernel.buffer(memref) not in ties.operands


def _suits_jax(value: Vector, padded: PaddedValues) -> bool:
    layout = padded.layouts.of(value)
    return element_bits(value.type) > 1 and layout is not None and layout.replication == 1


def _remote(op: ir.Operation, padded: PaddedValues) -> Transfer:
    """A store that has a fault stays, so that its rule reports it."""
    kernel = padded.ties.kernel
    value, memref = transferred(op)
    is_alike = (value.type.shape, value.type.element_type) == (
        memref.type.shape,
        memref.type.element_type,
    )
    is_multiplied = any(Mma.of(access.op) for access in kernel.buffer(memref).accesses)
    if not is_alike or is_multiplied or cluster_index.RULE.check(op, kernel):
        raise Obstructed(op)
    try:
        return Transfer(op, kernel)
    except Declined:
        raise Obstructed(op) from None


def _transforms_for(op: ir.Operation, buffer: Buffer, padded: PaddedValues) -> Transforms:
    """The author's. Otherwise a swizzle, for fewer bank conflicts, if all accesses take it."""
    if buffer.transforms:
        if buffer.transforms.tiling and not buffer.is_traced:
            raise Obstructed(op)
        return buffer.transforms
    # Members that state no transforms are all in row-major order.
    if twins := list(entangled_with(padded.ties.kernel, buffer)):
        if any(set(twin.pinned) - {Transforms()} or twin in padded.ties.operands for twin in twins):
            require_unentangled(padded.ties.kernel, buffer, op)
        return Transforms()
    if for_tmem := tiles.for_copy_to_tmem(buffer):
        return for_tmem
    may_tile = (
        buffer.is_traced
        and buffer.slices
        and all(view.dims[-2:] == tuple(sorted(view.dims[-2:])) for view in buffer.views.values())
        and all(copies.is_copy(a) or _is_masked(a.op, padded) for a in buffer.accesses)
    )
    usable = (s for s in reversed(SWIZZLES) if may_tile and not tiles.obstacle(buffer, s))
    if swizzle := next(usable, None):
        return Transforms.for_mma(swizzle, buffer.bits)
    value = transferred(op)[0]
    if may_tile and (layout := padded.layout_of(value)) and (rows := tiles.for_odd_rows(buffer)):
        access = banks.Access(layout, value.type.shape, buffer.bits)
        # One row has no conflicts, whatever the rows of its padding would have.
        if math.prod(value.type.shape[:-1]) > 1 and buffer.bits >= 8:
            return min(Transforms(), rows, key=access.conflicts)
    return Transforms()
