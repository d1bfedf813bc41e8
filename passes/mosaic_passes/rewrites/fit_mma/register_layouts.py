"""The register layouts of padded values. A masked load or store has to know them in advance."""

from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis import layouts
from mosaic_passes.analysis.layouts import TiledLayout
from mosaic_passes.analysis.mma import MMA, WGMMA, Mma
from mosaic_passes.analysis.ops import element_bits
from mosaic_passes.analysis.registers import LAYOUT_CAST
from mosaic_passes.rewrites.fit_mma.search import Fit
from mosaic_passes.rewrites.fit_mma.ties import Ties, is_splat, is_vector

_ShapeOf = Callable[[ir.Value], list[int]]


def default_layout(shape: Sequence[int]) -> TiledLayout | None:
    if len(shape) == 1:
        return layouts.element_per_thread_layout(min(shape[0] & -shape[0], 128))
    options = layouts.WGMMA_LAYOUT, layouts.EVERY_WARP_LAYOUT
    return next((layout for layout in options if layout.tiles_shape(shape)), None)


class RegisterLayouts:
    """The MMAs decide first, then the author's casts, then TMEM, and the rest follows those."""

    def __init__(
        self,
        ties: Ties,
        fits: list[tuple[Mma, Fit]],
        shape_of: _ShapeOf,
        from_tmem: dict[ir.Value, TiledLayout],
        has_new_height: set[ir.Value],
    ) -> None:
        """`has_new_height` are those of `from_tmem` whose buffer has another layout now."""
        self._group = group = ties.layouts.find
        self._known: dict[ir.Value, TiledLayout] = {}
        for mma, fit in fits:
            for number, layout in _demands(mma, fit).items():
                if is_vector(value := mma.operand(number)) and not is_splat(value):
                    self._known.setdefault(group(value), layout)
            if mma.op.results:
                self._known.setdefault(group(mma.op.result), _demands(mma, fit)[0])

        casts = [op for op in ties.ops if op.name == LAYOUT_CAST and op.result.type.rank > 1]
        edges = [(group(op.operands[0]), group(op.result)) for op in casts]
        outdated = _reachable({group(value) for value in has_new_height}, edges)
        for op in casts:
            pinned = TiledLayout.from_attribute(op.attributes["new_layout"])
            if (
                pinned
                and pinned.tiles_shape(shape_of(op.result))
                and group(op.result) not in outdated
            ):
                self._known.setdefault(group(op.result), pinned)
        for value, layout in from_tmem.items():
            requested = (
                self._known.get(after) for before, after in edges if before == group(value)
            )
            is_loaded_as_asked = group(value) not in outdated
            self._known.setdefault(
                group(value),
                next(filter(None, requested), layout) if is_loaded_as_asked else layout,
            )
        self._spread(edges)

        # Reductions and broadcasts tie a value's layout to that of another shape.
        reshapes = (
            op for op in ties.ops if op.name in _TIED_ACROSS_SHAPES and is_vector(op.operands[0])
        )
        values = (
            value for op in reshapes for value in (op.operands[0], op.result) if is_vector(value)
        )
        self._inferred = _reachable(set(map(group, values)), edges)

    def of(self, value: ir.Value, shape: Sequence[int]) -> TiledLayout | None:
        """None if only layout inference can tell."""
        if (known := self._known.get(self._group(value))) and not is_splat(value):
            return known
        return None if self._group(value) in self._inferred else default_layout(shape)

    def _spread(self, edges: list[tuple[ir.Value, ir.Value]]) -> None:
        both_ways = edges + [(after, before) for before, after in edges]
        while found := {
            b: self._known[a] for a, b in both_ways if a in self._known and b not in self._known
        }:
            self._known |= found


_TIED_ACROSS_SHAPES = {
    *("vector.multi_reduction", "vector.shape_cast"),
    *("vector.broadcast", "mosaic_gpu.broadcast_in_dim"),
}


def _demands(mma: Mma, fit: Fit) -> dict[int, TiledLayout]:
    """By operand."""
    bits = element_bits(mma.operand(1).type)
    if mma.op.name == MMA:
        return dict(enumerate(layouts.mma_layouts(bits, fit.m[0], fit.n[0])))
    if mma.op.name == WGMMA:
        return {
            0: layouts.WGMMA_LAYOUT,
            1: layouts.WGMMA_8_BIT_LAYOUT if bits == 8 else layouts.WGMMA_LAYOUT,
        }
    return {}


def _reachable(start: set[ir.Value], edges: list[tuple[ir.Value, ir.Value]]) -> set[ir.Value]:
    found = set(start)
    while more := {end for edge in edges if found & set(edge) for end in edge} - found:
        found |= more
    return found
