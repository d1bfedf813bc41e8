"""The ops for `dot_general` and `transpose` of values, which belong to no target."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_passes.ir.ops import array_attribute


class Labelled(NamedTuple):
    """A value with a label for each dimension, as in `einsum`."""

    value: ir.Value
    labels: Sequence[int]

    @property
    def sizes(self) -> dict[int, int]:
        return dict(zip(self.labels, self.value.type.shape, strict=True)) if self.labels else {}


@dataclasses.dataclass(frozen=True)
class Dot:
    """A `vector.contract`."""

    op: ir.Operation

    @property
    def parts(self) -> list[Labelled]:
        """The LHS, the RHS, and the value that their product is added to."""
        maps = (ir.AffineMapAttr(each).value for each in array_attribute(self.op, "indexing_maps"))
        labels = ([ir.AffineDimExpr(dim).position for dim in each.results] for each in maps)
        return list(map(Labelled, self.op.operands, labels))

    @property
    def adds(self) -> bool:
        return "<add>" in str(self.op.attributes.get("kind") or "<add>")


def contract(
    start: ir.Value,
    lhs: ir.Value,
    rhs: ir.Value,
    batch: Sequence[Sequence[int]],
    summed: Sequence[Sequence[int]],
) -> ir.Operation:
    """`batch` and `summed` list dimensions of each operand, as `dot_general` does."""
    kept = lhs.type.rank + rhs.type.rank - len(batch[0]) - 2 * len(summed[0])
    count, free = kept + len(summed[0]), iter(range(len(batch[0]), kept))
    labels = []
    for operand, own_batch, own_summed in zip((lhs, rhs), batch, summed, strict=True):
        shared = {dim: n for n, dim in (*enumerate(own_batch), *enumerate(own_summed, kept))}
        labels.append([shared[d] if d in shared else next(free) for d in range(operand.type.rank)])
    maps = [
        ir.AffineMapAttr.get(ir.AffineMap.get(count, 0, list(map(ir.AffineDimExpr.get, each))))
        for each in (*labels, range(kept))
    ]
    kinds = ("parallel" if label < kept else "reduction" for label in range(count))
    iterators = [ir.Attribute.parse(f"#vector.iterator_type<{kind}>") for kind in kinds]
    return vector.ContractionOp(
        start.type, lhs, rhs, start, ir.ArrayAttr.get(maps), ir.ArrayAttr.get(iterators)
    ).operation


def transpose(value: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order):
        return value
    type_ = ir.VectorType.get([value.type.shape[dim] for dim in order], value.type.element_type)
    return vector.transpose(type_, value, order)
