"""A buffer in SMEM or TMEM, with all its views and all the ops that touch it."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.core.capture_record import REFUSED_TRANSFORMS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import ops, views
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.mma import TCGEN05_MMA, WGMMA
from mosaic_passes.ir.views import View

SLICE_SMEM = "mosaic_gpu.slice_smem"
SLICE_TMEM = "mosaic_gpu.slice_tmem"
TMEM_ALLOC = "mosaic_gpu.tmem_alloc"
VECTOR_LOAD = "mosaic_gpu.vector_load"
VECTOR_STORE = "mosaic_gpu.vector_store"
ASYNC_LOAD = "mosaic_gpu.async_load"
ASYNC_STORE = "mosaic_gpu.async_store"
ASYNC_STORE_SMEM = "mosaic_gpu.async_store_smem"
LOAD_TMEM = "mosaic_gpu.async_load_tmem"
STORE_TMEM = "mosaic_gpu.async_store_tmem"
COPY_METADATA = "mosaic_gpu.async_store_sparse_metadata_smem_to_tmem"
COPY_SCALES = "mosaic_gpu.async_store_scales_smem_to_tmem"
COPY_DATA = "mosaic_gpu.async_store_smem_to_tmem"
CUSTOM_PRIMITIVE = "mosaic_gpu.custom_primitive"
WARP_MAP = "mosaic_gpu.warp_map"
INITIALIZE_BARRIER = "mosaic_gpu.initialize_barrier"
TMA_COPIES = ASYNC_LOAD, ASYNC_STORE
# JAX does not lower it. One rewrite leaves it for another.
SMEM_COPY = "memref.copy"
# On a `custom_primitive` of a rewrite, which applies a swizzle by the address, as TMA does.
BY_ADDRESS = "mosaic_opt.by_address"
# On a `custom_primitive` of a rewrite, which writes every element of its memref and reads none.
OVERWRITES = "mosaic_opt.overwrites"
# On a slice of staging memory: the bytes that each warpgroup has there.
SCRATCH = "mosaic_opt.scratch"
# On a subview of a `tmem_alloc`: the running warpgroup's columns, which hold all its buffers.
SHARE = "mosaic_opt.share"

# The ops that reach memory only through a memref's type and transforms, with the operand
# that they write. Any other op may do anything with its operands.
_WRITTEN_OPERAND = {
    VECTOR_LOAD: None,
    VECTOR_STORE: 1,
    ASYNC_LOAD: 1,
    ASYNC_STORE: None,
    ASYNC_STORE_SMEM: 1,
    SMEM_COPY: 1,
    LOAD_TMEM: None,
    STORE_TMEM: 1,
    COPY_METADATA: 1,
    COPY_SCALES: 1,
    COPY_DATA: 1,
    TCGEN05_MMA: 0,
    WGMMA: None,
}
_NO_ACCESS = {"mosaic_gpu.print_layout", "mosaic_gpu.tmem_dealloc"}


@dataclasses.dataclass(frozen=True)
class Access:
    op: ir.Operation
    operand: int
    view: View

    @property
    def is_opaque(self) -> bool:
        return self.op.name not in _WRITTEN_OPERAND

    @property
    def may_write(self) -> bool:
        return self.is_opaque or _WRITTEN_OPERAND[self.op.name] == self.operand


class Pin(NamedTuple):
    """An op that fixes the buffer's transforms."""

    op: ir.Operation
    transforms: Transforms


class Buffer:
    """One allocation. `roots` are the values that name all of it."""

    def __init__(self, roots: Sequence[ir.Value]) -> None:
        self.roots = list(roots)
        self.type: ir.MemRefType = roots[0].type
        self.views: dict[ir.Value, View] = {}
        self.accesses: list[Access] = []
        self.pins: list[Pin] = []
        self.layout_casts: list[ir.Operation] = []
        pending = [View.whole(root) for root in roots]
        while pending:
            view = pending.pop()
            self.views[view.value] = view
            for op, operand in ops.uses(view.value):
                pending += self._follow(view, op, operand)
        self.is_traced = all(view.is_traced for view in self.views.values())
        # Each once, in order.
        self.pinned = list(dict.fromkeys(pin.transforms for pin in self.pins))
        self.accessed_by = {access.op.name for access in self.accesses}
        self.derived: dict[Hashable, Any] = {}

    def repin(self, transforms: Transforms) -> None:
        """Changes the IR's `with_transforms` ops, which must be all of the pins."""
        for pin in self.pins:
            pin.op.attributes["transforms"] = transforms.to_attribute(pin.op.result.type)
            if REFUSED_TRANSFORMS in pin.op.attributes:
                del pin.op.attributes[REFUSED_TRANSFORMS]
        self.pins = [Pin(pin.op, transforms) for pin in self.pins]
        self.pinned = [transforms] if self.pins else []
        self.derived.clear()

    def _follow(self, view: View, op: ir.Operation, operand: int) -> list[View]:
        """Records one use of `view`, and returns the views that it makes."""
        name = op.name
        if name == views.WITH_TRANSFORMS:
            self._pin(op, op.attributes["transforms"], view)
        elif name == views.TMEM_LAYOUT_CAST:
            self.layout_casts.append(op)
        elif name == CUSTOM_PRIMITIVE and ops.is_smem(view.value.type):
            index = sum(ops.is_smem(value.type) for value in list(op.operands)[:operand])
            self._pin(op, ops.array_attribute(op, "in_transforms")[index], view)

        if name in views.VIEW_OPS:
            return [view.through(op)]
        if name == WARP_MAP:
            return [dataclasses.replace(view, value=op.regions[0].blocks[0].arguments[operand])]
        # Pallas lowers every store to a swap, and leaves the dead load to the canonicalizer.
        is_dead_load = name == VECTOR_LOAD and not ops.uses(op.result)
        if not is_dead_load and name not in _NO_ACCESS:
            self.accesses.append(Access(op, operand, view))
        return []

    def _pin(self, op: ir.Operation, attribute: ir.Attribute, view: View) -> None:
        self.pins.append(Pin(op, Transforms.from_attribute(attribute, view.value.type)))

    @functools.cached_property
    def slices(self) -> list[ir.Operation]:
        """The ops that cut the buffer out of SMEM or TMEM; none if it comes from elsewhere."""
        return [
            op for op in map(ops.producer, self.roots) if op and op.name in (SLICE_SMEM, SLICE_TMEM)
        ]

    @property
    def offset(self) -> int:
        return ops.integer_attribute(self.slices[0], "offset")

    @property
    def end(self) -> int:
        return self.offset + self.footprint

    @property
    def alias_id(self) -> int | None:
        return ops.attribute_value(self.slices[0], "alias_id")

    @property
    def is_barrier(self) -> bool:
        return "barrier" in str(self.type)

    @property
    def bits(self) -> int:
        return ops.element_bits(self.type)

    @property
    def transforms(self) -> Transforms | None:
        """What the kernel has pinned; None if it leaves them to layout inference."""
        return self.pins[0].transforms if self.pins else None

    @property
    def tmem_layout(self) -> TiledLayout | None:
        casts = self.layout_casts
        return TiledLayout.from_attribute(casts[0].attributes["new_layout"]) if casts else None

    @property
    def footprint(self) -> int:
        """Bytes of SMEM, or columns of TMEM."""
        if ops.is_tmem(self.type):
            return tmem_columns(self.type, self.tmem_layout)
        return ops.size_in_bytes(self.type)

    def __str__(self) -> str:
        space = "TMEM" if ops.is_tmem(self.type) else "SMEM"
        shape = ops.format_shape(self.type.shape) or "scalar"
        return f"the {shape} {self.type.element_type} {space} buffer"


def tmem_columns(type_: ir.MemRefType, layout: TiledLayout | None) -> int:
    cells = math.prod(type_.shape)
    if layout:
        cells = cells * layout.replication // layout.vector_length
    elif ops.element_bits(type_) == 2:  # Sparse metadata is always packed.
        cells //= 16
    return -(-cells // TMEM_LANES)


def own_part(allocation: ir.Value) -> ir.Value:
    """The running warpgroup's share of a `tmem_alloc`, or else all of it."""
    shares = (op.result for op, _ in ops.uses(allocation) if SHARE in op.attributes)
    return next(shares, allocation)


def tmem_copies(allocation: ir.Value) -> int:
    """How many warpgroups have a copy of its buffers."""
    return allocation.type.shape[1] // own_part(allocation).type.shape[1]


def root_of(value: ir.Value) -> ir.Value:
    """The memref that `value` is a view of."""
    while True:
        value = ops.outside_warp_map(value)
        op = ops.producer(value)
        if op is None or op.name not in views.VIEW_OPS:
            return value
        value = op.operands[0]
