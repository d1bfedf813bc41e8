"""What the rules judge, as plain data. A `Product` and a `TmaCopy` count too.

`ir_reader` makes these from ops. `mosaic_opt.jax_internals.failures` makes them from a jaxpr and
from the frames of JAX's exception, for a kernel that never became IR.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from mosaic_passes.analysis.tma import TmaCopy
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.hardware.product import Product
from mosaic_passes.hardware.targets import Feature, Target

Cargo = Literal["data", "scales", "sparse metadata"]


class MmaShapes(NamedTuple):
    """A product whose operands may disagree on M, N or K."""

    product: Product


class MmaTypes(NamedTuple):
    """Of `product`, only the element types need be right."""

    product: Product
    target: Target | None


class MmaPlacement(NamedTuple):
    # "SMEM", "TMEM" or "GMEM", by the names of `tcgen05_mma`'s parameters.
    spaces: Mapping[str, str]
    barrier_orders_tensor_core: bool


class ChosenSwizzles(NamedTuple):
    product: Product
    # By the operand's number.
    swizzles: dict[int, int]


class Allocation(NamedTuple):
    # Such as "128x64 f16".
    description: str
    # Bytes of SMEM, or columns of TMEM.
    size: int
    where: Position
    # Its first dimension, if that counts the stages of a pipeline.
    stages: int = 1
    # Buffers that share memory have the same range, or ranges that overlap.
    offset: int | None = None


class SmemUse(NamedTuple):
    needed: int
    available: int
    allocations: Sequence[Allocation]
    gpu: str


class TmemUse(NamedTuple):
    needed: int
    available: int
    allocations: Sequence[Allocation]


class SmemBuffer(NamedTuple):
    shape: Sequence[int]
    element: str
    bits: int
    tiling: Sequence[int]
    swizzle: int | None
    # Pallas asks more of a swizzle than the dialect does.
    is_pallas_ref: bool = False


class TiledSlice(NamedTuple):
    # A start, a size and a tile for each dimension. A start is None if it is not a constant.
    cuts: Sequence[tuple[int | None, int, int]]


class TmemBuffer(NamedTuple):
    shape: Sequence[int]
    # The elements in a cell, if JAX derives the layout from that and the shape.
    packing: int | None = None
    # The tile that its layout repeats, if it has one.
    tile: Sequence[int] | None = None


class UnstatedPacking(NamedTuple):
    """A TMEM buffer with neither `packed=` nor a layout."""

    element: str
    bits: int


class TmemUnion(NamedTuple):
    columns: int
    alignment: int


class Barriers(NamedTuple):
    arrivals: int = 1
    # How many share one register for their phases.
    group: int = 1


class CopyEnds(NamedTuple):
    # Such as "a TMA copy".
    copy: str
    source_element: str
    destination_element: str
    source_shape: Sequence[int]
    # The shape of the source that would fill the destination.
    wanted_shape: Sequence[int]


class TmaElements(NamedTuple):
    element: str
    bits: int
    reduction: str | None
    needs_tensor_map: bool


class TmaBox(NamedTuple):
    """A copy whose tiling is known, and that no sharing among blocks brings within the limits."""

    copy: TmaCopy


class TmaSmemView(NamedTuple):
    """As it lies in memory, after any tiling."""

    shape: Sequence[int]
    strides: Sequence[int]


class LaneLoad(NamedTuple):
    """A TMA load under Lane semantics."""

    size_in_bytes: int


class TmemCopy(NamedTuple):
    cargo: Cargo
    smem: Sequence[int]
    tmem: Sequence[int]
    element: str
    bits: int
    # None while layout inference has yet to choose it.
    packing: int | None
    target: Target | None = None


class RemoteStore(NamedTuple):
    """The value of an `async_store_smem`."""

    shape: Sequence[int]
    element: str
    size_in_bytes: int


class RemoteAtomic(NamedTuple):
    operation: str
    element: str


class Launch(NamedTuple):
    """Each size is along x, y and z. The grid counts blocks, not clusters."""

    block: Sequence[int]
    grid: Sequence[int] = (1, 1, 1)
    cluster: Sequence[int] = (1, 1, 1)


class RegisterCount(NamedTuple):
    """The argument of a `set_max_registers`."""

    registers: int


class FeatureUse(NamedTuple):
    feature: Feature
    # Completes "the kernel uses ...".
    what: str
    target: Target | None


class UnloweredPrimitive(NamedTuple):
    name: str
    # JAX's, if it has a rule for the primitive that refuses this use of it.
    reason: str = ""
    # The library's function that the kernel calls, such as "jax.nn.softplus".
    caller: str | None = None
    # Whether it is in code for a single warp, and would be lowered outside that.
    needs_warpgroup: bool = False
    target: Target | None = None
