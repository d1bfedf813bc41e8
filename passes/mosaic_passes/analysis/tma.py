"""A TMA copy between GMEM and SMEM, as the tensor map that JAX builds for it."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.addresses import Offset
from mosaic_passes.ir import ops
from mosaic_passes.ir.buffers import ASYNC_LOAD, ASYNC_STORE, SMEM_COPY, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel, cluster_around
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.vectors import is_vector

# The slice length of a dimension that is indexed with an integer.
SQUEEZED = -1
# On a copy that TMA cannot make, until the threads' code takes its place: the reason.
BY_THREADS = "mosaic_opt.by_threads"
# On a copy that JAX has refused in an earlier try.
REFUSED = "mosaic_opt.refused"
# On a copy that a rewrite may have deprived of its tensor map, until its edges are seen to.
MUST_CLIP = "mosaic_opt.must_clip"
BARRIER_GROUP = 2
INDEX_GROUPS = {ASYNC_LOAD: 3, ASYNC_STORE: 2}


class MapDim(NamedTuple):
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
        return f"the {ops.format_shape(self.gmem_shape)} {self.element} GMEM array"

    @functools.cached_property
    def tiles(self) -> dict[int, int]:
        """The tile size of each tiled axis."""
        axes = [axis for axis, length in enumerate(self.lengths) if length != SQUEEZED]
        tiling = self.transforms.tiling if self.transforms else ()
        return dict(zip(axes[len(axes) - len(tiling) :], tiling, strict=False))

    @functools.cached_property
    def dims(self) -> list[MapDim]:
        """Outermost first. Unknown transforms count as none."""
        return [dim for dim in self._all_dims if (dim.extent, dim.box) != (1, 1)]

    @functools.cached_property
    def ignored_axes(self) -> list[int]:
        """Those whose start JAX leaves out of the tensor map, along with their only tile."""
        outermost = {dim.axis: dim for dim in reversed(self._all_dims)}
        return [axis for axis, dim in outermost.items() if (dim.extent, dim.box) == (1, 1)]

    @functools.cached_property
    def _all_dims(self) -> list[MapDim]:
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
        return dims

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


def is_for_threads(op: ir.Operation) -> bool:
    """Whether a rewrite has left this copy for threads to make."""
    return op.name == SMEM_COPY or BY_THREADS in op.attributes


def smem_view(op: ir.Operation) -> ir.Value:
    return op.operands[op.name != ASYNC_STORE]


def smem_buffer(op: ir.Operation, kernel: Kernel) -> Buffer:
    return kernel.buffer(smem_view(op))


def gmem_array(op: ir.Operation) -> ir.Value:
    return op.operands[op.name != ASYNC_LOAD]


def uses_tma(op: ir.Operation) -> bool:
    """False for cp.async, which has no barrier, and for a malformed op."""
    return _is_left_to_jax(op) and not _lacks_barrier(op)


def uses_cp_async(op: ir.Operation) -> bool:
    return _lacks_barrier(op) and _is_left_to_jax(op)


def _lacks_barrier(op: ir.Operation) -> bool:
    return op.name == ASYNC_LOAD and not ops.operand_group(op, BARRIER_GROUP)


def _is_left_to_jax(op: ir.Operation) -> bool:
    if is_for_threads(op):
        return False
    gmem = gmem_array(op).type
    is_array = isinstance(gmem, ir.MemRefType) and gmem.has_static_shape
    return is_array and ops.is_smem(smem_view(op).type)


def gmem_starts(op: ir.Operation) -> list[ir.Value]:
    return [op.operands[number] for number in ops.operand_group(op, INDEX_GROUPS[op.name])]


def gmem_offset(op: ir.Operation) -> Offset:
    """From the start of the array. The rows of a gather do not count."""
    array, indices = gmem_array(op).type, gmem_starts(op)
    bits = ops.element_bits(array)
    terms = zip(indices, (stride * bits for stride in ops.strides_of(array)), strict=False)
    return Offset(0, tuple(term for term in terms if not is_vector(term[0])))


def collective_dims(op: ir.Operation) -> list[int]:
    return ops.integers_attribute(op, "collective")


def multicast_blocks(op: ir.Operation) -> int:
    """How many blocks fetch a share each of one box, for all of them."""
    dims = collective_dims(op)
    if not dims or not (cluster := cluster_around(op)):
        return 1
    whole = math.prod(n for n in ops.integers_attribute(op, "slice_lengths") if n != SQUEEZED)
    is_partitioned = whole != math.prod(smem_view(op).type.shape)
    return 1 if is_partitioned else math.prod(cluster[dim] for dim in dims)


def may_be_bulk(op: ir.Operation) -> bool:
    if op.name != ASYNC_LOAD:
        return "reduction_op" not in op.attributes
    mode = ops.attribute_value(op, "oob_fill_mode")
    return not _is_collective(op) and mode not in (None, mosaic_gpu.OOBFillMode.kZeros)


def _is_collective(op: ir.Operation) -> bool:
    return bool(collective_dims(op)) or "leader_tracked" in op.attributes


def tma_copy(op: ir.Operation, kernel: Kernel) -> TmaCopy | None:
    """For an `async_load` or `async_store`. None for gathers, transposes and malformed ops."""
    if not (read := _read_copy(kernel, op)):
        return None
    copy, buffer, view = read
    # Most rules about copies ask, and a rewrite in place clears what the buffer has derived.
    if (found := buffer.derived.get(key := (tma_copy, op))) is None:
        found = buffer.derived[key] = transformed(kernel, copy, known_transforms(buffer, view))
    return found


@derived
def transformed(kernel: Kernel, copy: TmaCopy, transforms: Transforms | None) -> TmaCopy:
    """A pipeline's copies are alike, and so share one object and what it has cached."""
    return dataclasses.replace(copy, transforms=transforms)


@derived
def _read_copy(kernel: Kernel, op: ir.Operation) -> tuple[TmaCopy, Buffer, ir.MemRefType] | None:
    """The copy lacks its transforms, which a rewrite may change in place."""
    if not uses_tma(op) or any(map(is_vector, op.operands)):
        return None
    gmem, smem = gmem_array(op).type, smem_view(op).type
    lengths = tuple(ops.integers_attribute(op, "slice_lengths"))
    if len(lengths) != gmem.rank or not all(lengths) or not smem.rank:
        return None
    shape, smem_strides = tuple(gmem.shape), ops.strides_of(smem)
    if ops.strides_of(gmem) != [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]:
        return None
    if smem_strides != sorted(smem_strides, reverse=True):
        return None

    element, bits = str(gmem.element_type), ops.element_bits(gmem)
    copy = TmaCopy(shape, lengths, element, bits, None, _is_collective(op), may_be_bulk(op))
    return copy, smem_buffer(op, kernel), smem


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
