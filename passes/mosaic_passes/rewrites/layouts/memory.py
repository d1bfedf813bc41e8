"""Settles how the buffers lie in SMEM, and loads and stores them in any layout."""

import dataclasses
import functools

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.analysis.inferred import jax_can_transfer
from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLES, Feature, lacks
from mosaic_passes.ir import buffers
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import (
    attribute_value,
    element_bits,
    integers_attribute,
    is_smem,
    is_transposed,
    owner,
    uses,
)
from mosaic_passes.ir.vectors import SLICE, transferred
from mosaic_passes.rewrites.common import atomics, emit, tiles
from mosaic_passes.rewrites.common.addressing import starts_in_phase
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.groups import sharing_a_swizzle
from mosaic_passes.rewrites.fit.values.masked import MaskedTransfer
from mosaic_passes.rules.ir_reader import atomic_of

TRANSFERS = (buffers.VECTOR_LOAD, buffers.VECTOR_STORE)
# The ops that work with a buffer whether or not it is tiled.
_TAKE_TILES = {
    *TRANSFERS,
    buffers.SMEM_COPY,
    *buffers.TMA_COPIES,
    buffers.COPY_DATA,
    buffers.ASYNC_STORE_SMEM,
}


def is_only_stored(op: ir.Operation) -> bool:
    """Whether it is a slice that the threads which hold its elements can store as they are."""
    return op.name == SLICE and all(
        user.name == buffers.VECTOR_STORE
        and not (atomic_of(user) or attribute_value(user, "multimem") or _is_remote(user))
        and element_bits(op.result.type) >= 8
        for user, _ in uses(op.result)
    )


def _is_remote(op: ir.Operation) -> bool:
    view = transferred(op)[1]
    return view.type.memory_space is not None and not is_smem(view.type)


def pin_transforms(kernel: Kernel) -> None:
    """Of the buffers that threads load or store, and that the author has left to inference."""
    views = (transferred(op)[1] for op in kernel.ops(*TRANSFERS))
    reached = dict.fromkeys(kernel.buffer(view) for view in views if is_smem(view.type))
    chosen = {each: _transforms_for(kernel, each) for each in reached if not each.pins}
    for buffer, transforms in chosen.items():
        for root in buffer.roots if buffer.slices else ():
            emit.wrap_uses(root, functools.partial(emit.with_transforms, transforms=transforms))
    kernel.refresh()


def _transforms_for(kernel: Kernel, buffer: Buffer) -> Transforms:
    """The widest swizzle that all its users can take, as inference would choose."""
    partners = sharing_a_swizzle(kernel, buffer)[0]
    operands = [(mma, a.operand) for b in partners for a in b.accesses if (mma := Mma.of(a.op))]
    if stated := next((each.transforms for each in partners if each.transforms), None):
        return Transforms.for_mma(stated.swizzle, buffer.bits) if stated.swizzle else stated
    is_free = buffer.accessed_by <= _TAKE_TILES and not any(entangled_with(kernel, buffer))
    if buffer.type.rank < 2 or not (operands or (is_free and buffer.is_traced)):
        return Transforms()
    if not operands and (for_tmem := tiles.for_copy_to_tmem(buffer)):
        return for_tmem
    usable = (
        swizzle
        for swizzle in sorted(SWIZZLES, reverse=True)
        if not any(each.is_traced and tiles.obstacle(each, swizzle) for each in partners)
        and not any(swizzles.swizzle_obstacle(mma.product, n, swizzle) for mma, n in operands)
    )
    swizzle = next(usable, min(SWIZZLES) if operands else None)
    return Transforms.for_mma(swizzle, buffer.bits) if swizzle else Transforms()


@dataclasses.dataclass(frozen=True)
class Transfer:
    """A load or a store in a given layout."""

    op: ir.Operation
    kernel: Kernel
    layout: TiledLayout
    # Without one, JAX's own op does it.
    masked: MaskedTransfer | None = None
    optimized: bool = False
    atomic: str | None = None

    @classmethod
    def of(cls, op: ir.Operation, layout: TiledLayout, kernel: Kernel) -> "Transfer":
        """JAX's op is the better one for tiled memory, where it has `stmatrix` and transposes."""
        value, view = transferred(op)
        transforms = kernel.buffer(view).transforms or Transforms()
        if _is_remote(op) or attribute_value(op, "multimem"):
            return cls(op, kernel, layout)
        is_plain = not atomic_of(op) and element_bits(view.type) > 1
        # JAX answers as if it could use `stmatrix` on every target.
        is_plain = is_plain and not (
            op.name == buffers.VECTOR_STORE
            and is_transposed(view.type)
            and lacks(kernel.target, Feature.STMATRIX)
        )
        if transforms.tiling and is_plain and starts_in_phase(kernel, view, transforms):
            for optimized in (True, False):
                if jax_can_transfer(view.type, transforms, layout, optimized=optimized):
                    return cls(op, kernel, layout, optimized=optimized)
        paddings = [Padding(size, size) for size in value.type.shape]
        masked = MaskedTransfer(kernel, view, transforms, paddings, layout)
        atomic = atomics.instruction_for(op) if op.name == buffers.VECTOR_STORE else None
        if atomic_of(op) and not atomic:
            return cls(op, kernel, layout)
        return cls(op, kernel, layout, masked, atomic=atomic)

    def load(self) -> ir.Value:
        """Emits a new load."""
        if self.masked:
            return self.masked.load()
        loaded = mosaic_gpu.vector_load(self.op.operands[0], optimized=self.optimized)
        return emit.made_in(loaded, self.layout)

    def store(self) -> None:
        """Replaces the store, whose operand has the layout by now."""
        if self.masked:
            with emit.between_barriers():
                self.masked.store(self.op.operands[0], self.atomic)
            self.op.erase()
        else:
            self.op.attributes["optimized"] = ir.BoolAttr.get(self.optimized)
            # The author's code may count on a thread to load the elements that it has stored.
            fence_store(self.op, self.kernel)


def store_window(store: ir.Operation, layout: TiledLayout, kernel: Kernel) -> None:
    """Replaces the store of a slice, whose operand has the layout by now."""
    part, view = transferred(store)
    whole, corner = owner(part).operands[0], integers_attribute(owner(part), "offsets")
    window = [range(at, at + size) for at, size in zip(corner, part.type.shape, strict=True)]
    transforms = kernel.buffer(view).transforms or Transforms()
    paddings = [Padding(size, size) for size in whole.type.shape]
    masked = MaskedTransfer(kernel, view, transforms, paddings, layout).of_window(window)
    with emit.between_barriers():
        masked.store(whole, None)
    store.erase()
