"""What a pattern knows when it plans: the padding and the layout of each value."""

import dataclasses
from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits
from mosaic_passes.ir.vectors import Vector
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values.register_layouts import RegisterLayouts
from mosaic_passes.rewrites.fit.values.steps import Fill


@dataclasses.dataclass(frozen=True)
class PaddedValues:
    ties: Ties
    allocator: Allocator
    # Has every vector that changes.
    paddings: dict[Vector, list[Padding]]
    layouts: RegisterLayouts
    # Of the operands of the MMAs that are fitted.
    swizzles: dict[Buffer, int]
    # Of the buffers that masked transfers reach. The first of those transfers settles them.
    transforms: dict[Buffer, Transforms] = dataclasses.field(default_factory=dict)

    def fill(
        self, op: ir.Operation, operand: int, dims: Iterable[int], filler: float
    ) -> list[Fill]:
        """Puts `filler` in the operand's padding along `dims`, if it has any."""
        each = self.paddings.get(op.operands[operand])
        grown = {dim: each[dim] for dim in dims if each and each[dim].padded > each[dim].size}
        return [Fill(op, operand, grown, filler)] if grown else []

    def staging(self, value: Vector) -> Staging:
        """For passing the padded value from one layout to another."""
        if element_bits(value.type) < 8:
            raise Declined("a padded value needs two layouts, and has no byte for each element")
        return Staging(self.allocator, self.layouts.shape_of(value), value.type.element_type)
