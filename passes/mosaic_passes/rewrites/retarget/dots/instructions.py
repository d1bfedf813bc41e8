"""Chooses the MMA for a product of two matrices, and brings the operands to where it takes them.

What is not an `mma` becomes a `wgmma`, on every target. The port to the target's own comes next.
"""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.core.capture_record import UNSIGNED_OPERANDS
from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.product import LHS, OPERAND_NAMES, RHS, Matrix
from mosaic_passes.hardware.product import Product as Description
from mosaic_passes.ir import vectors
from mosaic_passes.ir.buffers import TMEM_ALLOC
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import (
    LOOPS,
    ancestors,
    attribute_value,
    element_bits,
    is_transposed,
    owner,
)
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.dots.products import Product
from mosaic_passes.rewrites.retarget.dots.sources import (
    PROXY_FENCE,
    Source,
    fence_before_refill,
    untransposed,
)
from mosaic_passes.rewrites.retarget.dots.tiles import Tile, Tiles

# An `mma` takes up to so many rows with less padding than the others.
_FEW_ROWS = 32
# Each warp holds all of its RHS, so a larger one is better staged: with few rows, and with more.
_SMALL_RHS, _TINY_RHS = 64 * 64, 32 * 32


@dataclasses.dataclass(frozen=True)
class _InPlace:
    source: Source
    # By threads.
    is_stored: bool


@dataclasses.dataclass(frozen=True)
class _Staged:
    tile: Tile
    # Whether the tile holds the operand's transpose.
    is_flipped: bool
    # The loop before which it is stored, since it is the same in every step.
    loop: ir.Operation | None


@dataclasses.dataclass(frozen=True)
class Choice:
    product: Product
    kernel: Kernel
    # For the operands that are not taken from registers. With none, it is an `mma`.
    places: dict[int, _InPlace | _Staged]

    @classmethod
    def of(
        cls, product: Product, kernel: Kernel, tiles: Tiles | None = None, hoists: bool = False
    ) -> "Choice":
        """Without `tiles`, nothing is staged. With `hoists`, it is staged outside loops."""
        operands = {LHS: product.lhs, RHS: product.rhs}
        places: dict[int, _InPlace | _Staged] = {}
        if not _has_wgmma_for(product, kernel):
            return cls(product, kernel, {})
        for number, value in operands.items():
            source = Source.of(value)
            if source and source.is_intact_at(product.op, kernel) and _can_read(source, number):
                places[number] = _InPlace(source, source.is_written_by_threads(kernel))
        if RHS not in places and (_is_small(product, kernel) or not tiles):
            return cls(product, kernel, {})
        for number, value in operands.items():
            bits, (stored, order) = element_bits(value.type), untransposed(value)
            loop = _outermost_loop_without(stored, product.op) if hoists else None
            suits_registers = number == LHS and bits > 8 and order == [0, 1] and not loop
            if number in places or suits_registers or not tiles:
                continue
            # Only 16-bit operands may be contiguous along M or N.
            is_flipped = order != [0, 1] if bits == 16 else number == RHS
            shape = value.type.shape[:: -1 if is_flipped else 1]
            key = number, is_flipped, product.lhs.type, product.rhs.type, loop and (value, loop)
            tile = tiles.get(shape, value.type.element_type, loop or product.op, key)
            places[number] = _Staged(tile, is_flipped, loop)
        return cls(product, kernel, places)

    @property
    def can_absorb_addition(self) -> bool:
        """A `wgmma` would keep only 13 bits of what it adds to products of 8-bit floats."""
        is_fp8 = str(self.product.lhs.type.element_type) in mma_limits.FP8
        return not (is_fp8 and self.places and _family(self.kernel) == "wgmma")

    @property
    def _reads_stores(self) -> bool:
        return any(
            not p.loop if isinstance(p, _Staged) else p.is_stored for p in self.places.values()
        )

    @property
    def _has_proxy_fence(self) -> bool:
        return self._reads_stores and _family(self.kernel) != "mma"

    def __str__(self) -> str:
        if not self.places:
            return "an mma"
        name = "an MMA" if _family(self.kernel) != "wgmma" else "a wgmma"
        ways = []
        for kind, way in ((_InPlace, "reads {} in SMEM"), (_Staged, "has {} stored to SMEM")):
            if names := [OPERAND_NAMES[n] for n, p in self.places.items() if isinstance(p, kind)]:
                ways.append(way.format("both operands" if names[1:] else f"its {names[0]}"))
        return f"{name} that {' and '.join(ways)}"

    def emit(self) -> None:
        product = self.product
        with ir.InsertionPoint(product.op), product.op.location:
            operands = {LHS: product.lhs, RHS: product.rhs}.items()
            loaded = [v for n, v in operands if not isinstance(self.places.get(n), _InPlace)]
            if not self._has_proxy_fence:
                fence_before_refill(loaded, self.kernel)
            if self.places:
                result = self._wgmma()
            else:
                result = mosaic_gpu.mma(product.start, product.lhs, product.rhs)
        if any(product.unsigned):
            marks = ir.ArrayAttr.get(list(map(ir.BoolAttr.get, product.unsigned)))
            owner(result).attributes[UNSIGNED_OPERANDS] = marks
        emit.replace(product.op, result)

    def _wgmma(self) -> ir.Value:
        """It has ended before the next statement, which may release or overwrite its operands."""
        lhs, rhs = self._operand(LHS, self.product.lhs), self._operand(RHS, self.product.rhs)
        if self._has_proxy_fence:
            emit.ptx(PROXY_FENCE)
        needs_barriers = self._reads_stores and not self.kernel.auto_barriers
        if self._has_proxy_fence or needs_barriers:
            emit.warpgroup_barrier()
        start = mosaic_gpu.optimization_barrier([self.product.start])
        emit.ptx("wgmma.fence.sync.aligned;", convergent=True)
        result = mosaic_gpu.wgmma(start, lhs, rhs)
        emit.ptx("wgmma.commit_group.sync.aligned;", convergent=True)
        emit.ptx("wgmma.wait_group.sync.aligned 0;", convergent=True)
        if needs_barriers:
            emit.warpgroup_barrier()
        return result

    def _operand(self, number: int, value: ir.Value) -> ir.Value:
        place = self.places.get(number)
        if not isinstance(place, _Staged):
            return place.source.view() if place else value
        stored, order = untransposed(value)
        is_turned = place.is_flipped != (order != [0, 1])
        with ir.InsertionPoint(place.loop or self.product.op):
            place.tile.store(stored, (1, 0) if is_turned else (0, 1))
            if place.loop and _family(self.kernel) != "mma":
                emit.ptx(PROXY_FENCE)
                emit.warpgroup_barrier()
        view = place.tile.view()
        return emit.transpose(view, (1, 0)) if place.is_flipped else view


def _outermost_loop_without(value: ir.Value, user: ir.Operation) -> ir.Operation | None:
    """Of those around `user`."""
    around = set(ancestors(owner(value)))
    loops = [op for op in ancestors(user) if op.name in LOOPS and op not in around]
    return loops[-1] if loops else None


def _family(kernel: Kernel) -> str:
    """Every GPU has `mma`."""
    return kernel.target.mma_family if kernel.target else "mma"


def _is_small(product: Product, kernel: Kernel) -> bool:
    (m, k), n = product.lhs.type.shape, product.rhs.type.shape[1]
    if not mma_limits.LOWERS_MMA:
        return False
    if m <= _FEW_ROWS:
        return k * n <= _SMALL_RHS
    return k * n <= _TINY_RHS and _family(kernel) == "mma"


def _has_wgmma_for(product: Product, kernel: Kernel) -> bool:
    """Whether the target has one for these types, or an MMA that it can be ported to."""
    if not kernel.target:
        return False
    allocations = kernel.ops(TMEM_ALLOC)
    used = sum(op.result.type.shape[1] for op in allocations)
    is_collective = any(attribute_value(op, "collective") for op in allocations)
    if is_collective or 2 * used > kernel.target.tmem_columns:
        return False
    element = str(product.lhs.type.element_type)
    matrix = Matrix((), element, "smem")
    name = "tcgen05_mma" if _family(kernel) == "tcgen05" else "wgmma"
    described = Description(name, matrix, matrix, matrix)
    return element in mma_limits.accumulators(described, kernel.target, hardware=True)


def _can_read(source: Source, number: int) -> bool:
    """Whether the operand lies in an order that the tensor cores take."""
    if element_bits(source.memory.type) == 16:
        return True
    swaps = [op for op in source.moves if op.name == vectors.TRANSPOSE]
    if any(op.result.type.rank != 2 for op in swaps):
        return False
    return (is_transposed(source.memory.type) + len(swaps)) % 2 == (number == RHS)
