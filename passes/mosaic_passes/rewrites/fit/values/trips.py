"""Takes values through staging memory, where they can lose or gain their padding."""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir import dialect
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import element_bits, size_in_bytes
from mosaic_passes.ir.vectors import Vector
from mosaic_passes.rewrites.common import banks, emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.staging import Staging, narrowed, read, widened
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.values.masked import MaskedTransfer
from mosaic_passes.rewrites.fit.values.transfers import Masking

# A larger value goes in strips of its columns, which take less SMEM and more barriers.
_MOST_BYTES_AT_ONCE = 16384
_STRIP_WIDTHS = (128, 64, 32)


@dataclasses.dataclass(frozen=True)
class Side:
    """One end of a trip through staging memory: a value that is stored there, or loaded."""

    kernel: Kernel
    # The author's.
    shape: Sequence[int]
    masking: Masking | None = None
    # Of a value that is not padded. Without one, inference chooses.
    layout: TiledLayout | None = None
    # Of a value that has other dimensions than the staging memory; see `MaskedTransfer`.
    dims: Sequence[int | None] | None = None
    # Of a value of which only this part is stored.
    window: Sequence[range] = ()

    def in_strips(self, width: int) -> "Side | None":
        """The same for so many columns; None if the value cannot be cut there."""
        shape = [*self.shape[:-1], width]
        if self.dims is not None:
            return None
        if not self.masking:
            is_cut = self.layout and self.layout.tiles_shape(shape)
            return dataclasses.replace(self, shape=shape) if is_cut else None
        *rows, columns = self.masking.paddings
        if self.masking.staging or columns.changes or width % self.masking.layout.tiles[0][-1]:
            return None
        masking = dataclasses.replace(self.masking, paddings=[*rows, Padding(width, width)])
        window = [*self.window[:-1], range(width)] if self.window else ()
        return Side(self.kernel, shape, masking, window=window)

    def prepared(self, value: Vector) -> Vector:
        """May use the staging memory itself, so it comes before any `store`."""
        value = widened(value)
        if self.masking:
            return self.masking.before_store(value)
        return emit.layout_cast(value, self.layout) if self.layout else value

    def with_own_addresses(self) -> "Side":
        """The same by a masked transfer, which takes any transforms. It must have a layout."""
        if self.masking:
            return self
        assert self.layout
        whole = [Padding(size, size) for size in self.shape]
        return dataclasses.replace(self, masking=Masking(whole, self.layout, None), layout=None)

    def store(self, value: Vector, staging: Staging, corner: Sequence[int] = ()) -> None:
        if self.masking:
            transfer = self._masked(staging.view(), staging, self.masking).at(corner)
            with emit.between_barriers():
                (transfer.of_window(self.window) if self.window else transfer).store(value, None)
        else:
            staging.write(value, staging.view())

    def load(self, staging: Staging, shape: Sequence[int] = ()) -> Vector:
        """`shape` is one in which to see the staging memory."""
        tile = staging.view(shape=shape)
        if self.masking:
            return self.masking.after_load(self._masked(tile, staging, self.masking).load())
        return read(tile, self.layout)

    def _masked(self, tile: ir.Value, staging: Staging, masking: Masking) -> MaskedTransfer:
        paddings, layout = masking.paddings, masking.layout
        return MaskedTransfer(self.kernel, tile, staging.transforms, paddings, layout, self.dims)


@dataclasses.dataclass(frozen=True)
class Trip:
    # Each with where it goes in the staging memory. A later one may overwrite an earlier.
    sources: Sequence[tuple[Sequence[int], Side]]
    staging: Staging
    target: Side
    strips: int = 1

    @classmethod
    def of(
        cls,
        sources: Sequence[tuple[Sequence[int], Side]],
        target: Side,
        whole: ir.VectorType,
        allocator: Allocator,
    ) -> "Trip":
        """`whole` is what the staging memory holds."""
        *rows, columns = whole.shape
        sides, size = [*(side for _, side in sources), target], size_in_bytes(whole)
        strips = 1
        widths = [width for width in _STRIP_WIDTHS if columns % width == 0]
        if size > _MOST_BYTES_AT_ONCE and widths and all(s.shape[1:] == [columns] for s in sides):
            width = next(
                (w for w in widths if size * w <= _MOST_BYTES_AT_ONCE * columns), widths[-1]
            )
            if len(cut := [s for side in sides if (s := side.in_strips(width))]) == len(sides):
                sides, strips = cut, columns // width
        staging = Staging(allocator, [*rows, columns // strips], whole.element_type)
        staging.transforms = _transforms_for(sides, staging.type)
        if staging.transforms.swizzle:
            sides = [side.with_own_addresses() for side in sides]
        places = [place for place, _ in sources]
        return cls(list(zip(places, sides, strict=False)), staging, sides[-1], strips)

    @classmethod
    def between(
        cls, type_: ir.VectorType, source: TiledLayout, target: TiledLayout, allocator: Allocator
    ) -> "Trip":
        """From one layout to another."""
        before, after = (Side(allocator.kernel, type_.shape, None, x) for x in (source, target))
        return cls.of([((), before)], after, type_, allocator)

    def take(self, *values: Vector, reshaped: bool = False) -> Vector:
        """If `reshaped`, the target has the elements of the staging memory in another shape."""
        ready = [side.prepared(v) for (_, side), v in zip(self.sources, values, strict=True)]
        strips = []
        for number in range(self.strips):
            for (place, side), value in zip(self.sources, ready, strict=True):
                *rows, columns = value.type.shape
                width = columns // self.strips
                strip = emit.vector_part(value, (0, number * width), [*rows, width])
                side.store(strip, self.staging, place)
            strips.append(self.target.load(self.staging, self.target.shape if reshaped else ()))
        return narrowed(dialect.concatenate(strips, 1), values[0].type.element_type)


def _transforms_for(sides: Sequence[Side], tile: ir.MemRefType) -> Transforms:
    """The last side is the target. A layout that inference chooses may allow no transforms."""
    layouts = [side.masking.layout if side.masking else side.layout for side in sides]
    if not all(layouts) or any(side.dims is not None for side in sides):
        return Transforms()
    shapes = [*[tile.shape] * len(sides[1:]), sides[-1].shape]
    accesses = zip(filter(None, layouts), shapes, strict=True)
    return banks.with_fewest_conflicts(
        [banks.Access(*each, element_bits(tile)) for each in accesses]
    )
