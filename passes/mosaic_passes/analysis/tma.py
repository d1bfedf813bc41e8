"""A TMA copy between GMEM and SMEM, as the tensor map that JAX builds for it."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.buffers import ASYNC_LOAD, ASYNC_STORE, Buffer
from mosaic_passes.analysis.caching import derived
from mosaic_passes.analysis.indices import constant_index
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.ops import (
    attribute_value,
    element_bits,
    format_shape,
    is_smem,
    operand_group,
    strides_of,
)

# The slice length of a dimension that is indexed with an integer.
SQUEEZED = -1
BARRIER_GROUP = 2
INDEX_GROUPS = {ASYNC_LOAD: 3, ASYNC_STORE: 2}


@dataclasses.dataclass(frozen=True)
class MapDim:
    """One dimension of a tensor map. A tiled dimension of the array makes two."""

    axis: int
    extent: int
    stride_bits: int
    box: int
    # How many of the array's elements along `axis` one step of this dimension covers.
    step: int = 1
    is_squeezed: bool = False


@dataclasses.dataclass(frozen=True)
class TmaCopy:
    """The GMEM array is row-major."""

    gmem_shape: tuple[int, ...]
    lengths: tuple[int, ...]
    element: str
    bits: int
    # None while layout inference has yet to choose them.
    transforms: Transforms | None
    # Whether the box is shared out among the blocks of a cluster.
    is_collective: bool = False
    # A contiguous copy needs no tensor map, unless it reduces or fills with zeros.
    may_be_bulk: bool = False

    @property
    def array(self) -> str:
        return f"the {format_shape(self.gmem_shape)} {self.element} GMEM array"

    @functools.cached_property
    def tiles(self) -> dict[int, int]:
        """The tile size of each tiled axis."""
        axes = [axis for axis, length in enumerate(self.lengths) if length != SQUEEZED]
        tiling = self.transforms.tiling if self.transforms else ()
        return dict(zip(axes[len(axes) - len(tiling) :], tiling, strict=False))

    @functools.cached_property
    def dims(self) -> list[MapDim]:
        """Outermost first. Unknown transforms count as none."""
        squeezed, outer, inner, tiles = [], [], [], self.tiles
        for axis, (size, length) in enumerate(zip(self.gmem_shape, self.lengths, strict=True)):
            stride = math.prod(self.gmem_shape[axis + 1 :]) * self.bits
            if length == SQUEEZED:
                squeezed.append(MapDim(axis, size, stride, 1, is_squeezed=True))
            elif tile := tiles.get(axis):
                outer.append(MapDim(axis, -(-size // tile), stride * tile, length // tile, tile))
                inner.append(MapDim(axis, min(size, tile), stride, tile))
            else:
                outer.append(MapDim(axis, size, stride, length))
        dims = [*squeezed, *outer, *inner]
        if dims and self.bits < 8:  # JAX copies narrow elements as whole bytes.
            last, packing = dims[-1], 8 // self.bits
            extent, box = (-(-size // packing) for size in (last.extent, last.box))
            dims[-1] = MapDim(last.axis, extent, last.stride_bits * packing, box, packing)
        return [dim for dim in dims if (dim.extent, dim.box) != (1, 1)]

    @property
    def is_bulk(self) -> bool:
        if not self.may_be_bulk or (self.transforms and self.transforms.swizzle):
            return False
        stride = max(self.bits, 8)
        for dim in reversed(self.dims):
            if dim.box != 1 and dim.stride_bits != stride:
                return False
            stride *= dim.box
        return True


def smem_buffer(op: ir.Operation, kernel: Kernel) -> Buffer:
    return kernel.buffer(op.operands[op.name == ASYNC_LOAD])


def window_starts(op: ir.Operation) -> list[int | None]:
    """Where the copy starts in GMEM; None where that is not a constant."""
    operands = op.operands
    return [constant_index(operands[n]) for n in operand_group(op, INDEX_GROUPS[op.name])]


def tma_copy(op: ir.Operation, kernel: Kernel) -> TmaCopy | None:
    """For an `async_load` or `async_store`. None for gathers, transposes and malformed ops."""
    read = _read_copy(kernel, op)
    return read and _transformed(kernel, read.copy, known_transforms(*read.smem))


@derived
def _transformed(kernel: Kernel, copy: TmaCopy, transforms: Transforms | None) -> TmaCopy:
    """A pipeline's copies are alike, and so share one object and what it has cached."""
    return dataclasses.replace(copy, transforms=transforms)


class _Read(NamedTuple):
    # Without the transforms, which a rewrite may change in place.
    copy: TmaCopy
    smem: tuple[Buffer, ir.MemRefType]


@derived
def _read_copy(kernel: Kernel, op: ir.Operation) -> _Read | None:
    is_load = op.name == ASYNC_LOAD
    gmem, smem = (op.operands[number].type for number in ((0, 1) if is_load else (1, 0)))
    lengths = tuple(op.attributes["slice_lengths"])
    if is_load and not operand_group(op, BARRIER_GROUP):
        return None  # This is cp.async, which has no tensor map.
    if any(isinstance(value.type, ir.VectorType) for value in op.operands):
        return None
    if not (is_smem(smem) and isinstance(gmem, ir.MemRefType) and gmem.has_static_shape):
        return None
    if len(lengths) != gmem.rank or not all(lengths) or not smem.rank:
        return None
    shape, smem_strides = tuple(gmem.shape), strides_of(smem)
    if strides_of(gmem) != [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]:
        return None
    if smem_strides != sorted(smem_strides, reverse=True):
        return None

    if is_load:
        is_collective = bool(len(op.attributes["collective"])) or "leader_tracked" in op.attributes
        mode = attribute_value(op, "oob_fill_mode")
        may_be_bulk = not is_collective and mode not in (None, mosaic_gpu.OOBFillMode.kZeros)
    else:
        is_collective, may_be_bulk = False, "reduction_op" not in op.attributes
    element, bits = str(gmem.element_type), element_bits(gmem)
    copy = TmaCopy(shape, lengths, element, bits, None, is_collective, may_be_bulk)
    return _Read(copy, (smem_buffer(op, kernel), smem))


def known_transforms(buffer: Buffer, view: ir.MemRefType) -> Transforms | None:
    """Those that `buffer` surely gets, provided that `view` consists of whole tiles."""
    if not buffer.is_traced:
        return None
    pinned = buffer.pinned
    if not pinned and buffer.slices and buffer.type.rank < 2:
        return Transforms()  # Inference tiles only two dimensions.
    if len(pinned) != 1:
        return None
    [transforms] = pinned
    tiled = zip(reversed(view.shape), reversed(transforms.tiling), strict=False)
    fits = len(transforms.tiling) <= view.rank and all(t > 0 and s % t == 0 for s, t in tiled)
    return transforms if fits else None
